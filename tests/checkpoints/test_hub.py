"""Hub ids and hf:// URLs, against a Hub on loopback."""

import json
import shutil
import time
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest
from generate_checkpoint import generate
from huggingface_hub import constants, hf_hub_download
from support.cluster import Cluster
from support.commands import run
from support.files import contents, manifest_of
from support.hub import MODEL, OTHER_TOKEN, TOKEN, generate_as_published, hub_of
from support.interrupting import interrupt

import streamq
from streamq import notices
from streamq.api import audit, quality
from streamq.checkpoints import hub as hub_client
from streamq.containers import hub_replies, retries, spool
from streamq.containers.local_folder import LocalFolder
from streamq.sizes import MiB, format_size

URL = f"hf://{MODEL}"
SHARD = "00001-of-00004.safetensors"
both_forms = pytest.mark.parametrize("source", [MODEL, URL], ids=["id", "url"])


@pytest.fixture
def hub(shared_model, monkeypatch, tmp_path):
    """The client reads HF_ENDPOINT and the like only once, so here its constants are set."""
    with hub_of(shared_model) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr("streamq.containers.hub_folder._spools", {})
        yield hub


@pytest.fixture
def waits(monkeypatch):
    """What would have been slept."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, time=time.time, monotonic=lambda: sum(slept))
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(retries, "_told_until", {})
    monkeypatch.setattr(hub_replies, "time", clock)
    return slept


@pytest.fixture
def told():
    with notices.heard_by((heard := []).append):
        yield heard


def weights_of(output):
    return {name: data for name, data in contents(output).items() if "manifest" not in name}


def cached_shards(tmp_path):
    return list(tmp_path.glob("cache/**/*.safetensors"))


@both_forms
def test_a_gated_model_converts_and_the_token_stays_on_the_hub(
    source, hub, reference, monkeypatch, tmp_path
):
    hub.is_gated = True
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    streamq.quantize(source, tmp_path / "out")
    assert weights_of(tmp_path / "out") == weights_of(reference)
    assert manifest_of(tmp_path / "out")["hub"] == {"model": MODEL, "commit": hub.branches["main"]}
    assert bool(cached_shards(tmp_path)) == (source == MODEL)
    assert {each.token for each in hub.requests if each.kind == "cdn"} == {None}


@both_forms
@pytest.mark.parametrize(
    ("state", "token", "revision", "cure"),
    [
        ("is_gated", None, None, "not logged in. Accept its terms at http.*`hf auth login`"),
        ("is_gated", OTHER_TOKEN, None, "account has no access yet. Accept its terms at http"),
        ("is_gated", "hf_revoked", None, "does not accept your token"),
        ("is_private", None, None, "Check the spelling. If it is private, run `hf auth login`"),
        ("is_private", OTHER_TOKEN, None, "Check the spelling. If it is private, use a token"),
        ("lists_sizes", None, "v2", "has no revision v2"),
    ],
)
def test_a_refusal_comes_at_once_with_its_cure(
    source, state, token, revision, cure, hub, waits, monkeypatch, tmp_path
):
    setattr(hub, state, True)
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(streamq.InputError, match=cure):
        streamq.quantize(source, tmp_path / "out", revision=revision)
    assert not waits
    assert len(hub.requests) <= 2
    assert not (tmp_path / "out").exists()


def test_every_command_explains_a_gate(hub, reference, tmp_path):
    pytest.importorskip("transformers")  # The last two commands ask for it first.
    hub.is_gated = True
    (text := tmp_path / "text.txt").write_text("Some words.")
    for command in (
        lambda: streamq.plan(URL),
        lambda: audit.inspect(MODEL),
        lambda: streamq.dequantize(URL, tmp_path / "out"),
        lambda: streamq.verify(reference, source=MODEL),
        lambda: quality.calibrate(URL, tmp_path / "imatrix.gguf"),
        lambda: quality.evaluate(MODEL, [reference], text=text),
    ):
        with pytest.raises(streamq.InputError, match="is gated"):
            command()


@both_forms
def test_each_rate_limit_is_waited_out_as_its_reply_says(
    source, hub, waits, told, reference, tmp_path
):
    hub.upsets = {
        "listing": [(429, {"RateLimit": '"api";r=0;t=55'})],
        "resolve": [(429, {"RateLimit": '"resolvers";r=7;t=200', "Retry-After": "30"})],
        "cdn": [(429, {"Retry-After": "7"})],
    }
    streamq.quantize(source, tmp_path / "out")
    assert waits == [56, 31, 8]
    assert told == [
        f"The Hub limits requests; waiting {seconds:.0f} s. `hf auth login` raises the limit."
        for seconds in waits
    ]
    assert weights_of(tmp_path / "out") == weights_of(reference)


@pytest.mark.parametrize("kind", ["resolve", "cdn"])
def test_a_download_waits_too_and_says_so(kind, hub, waits, told, shared_model):
    hub.upsets[kind] = [(429, {"Retry-After": formatdate(time.time() + 100, usegmt=True)})]
    name = next(shared_model.glob("*.safetensors")).name
    path = hub_client.download(hub_client.Commit(MODEL, hub.branches["main"]), None, [name])
    assert (path / name).read_bytes() == (shared_model / name).read_bytes()
    assert waits == [pytest.approx(100, abs=10)]
    assert len(told) == 1


@pytest.mark.parametrize(
    ("kind", "reply", "cause"),
    [
        ("listing", (429, {}), "still limits requests after 8 waits"),
        ("resolve", (429, {"Retry-After": "86400"}), "no more requests for 24.0 hours"),
        ("cdn", (403, {}), r"127.0.0.1 for its files, which refuses new links too \(status 403"),
        ("cdn", (503, {}), r"cannot be reached for owner/model \(status 503\)"),
        ("cdn", (200, {}, b"<html>"), "not from the file that the Hub lists"),
    ],
)
def test_a_failure_that_lasts_is_named(kind, reply, cause, hub, waits):
    hub.upsets[kind] = [reply] * 100
    with pytest.raises(streamq.StreamqError, match=cause) as caught:
        streamq.plan(URL)
    assert "key=" not in str(caught.value)


@pytest.mark.parametrize("expires", [False, True])
def test_a_file_is_resolved_again_only_when_its_url_expires(expires, hub, reference, tmp_path):
    hub.cut_after, hub.cut_expires = 100_000, expires
    streamq.quantize(URL, tmp_path / "out")
    assert weights_of(tmp_path / "out") == weights_of(reference)
    assert hub.count("cdn", SHARD) > 4
    assert (hub.count("resolve", SHARD) > 4) if expires else (hub.count("resolve", SHARD) == 1)


@both_forms
def test_a_push_in_mid_job_changes_nothing(source, hub, reference, monkeypatch, tmp_path):
    planned, ask = hub.branches["main"], hub_client._ask
    tuned = generate(tmp_path / "tuned", experts=12, shard_size=500_000, seed=1)
    monkeypatch.setattr(hub_client, "_ask", lambda *given: (ask(*given), hub.push(tuned))[0])
    hub.cut_after, hub.cut_expires = 300_000 * (source == URL), True
    streamq.quantize(source, tmp_path / "out")
    assert weights_of(tmp_path / "out") == weights_of(reference)
    assert manifest_of(tmp_path / "out")["hub"]["commit"] == planned
    assert streamq.verify(tmp_path / "out", source=URL).ok


def test_a_download_serves_offline(hub, monkeypatch, tmp_path):
    streamq.quantize(MODEL, tmp_path / "out")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "using the cached" in streamq.plan(MODEL).warnings[0]
    with pytest.raises(streamq.StreamqError, match=r"not a local path. The Hub cannot be reached"):
        streamq.plan("owner/other")


def test_a_cached_config_alone_does_not_hide_that_the_hub_is_away(hub, monkeypatch):
    hf_hub_download(MODEL, "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(streamq.StreamqError, match="The Hub cannot be reached"):
        streamq.plan(MODEL)


@pytest.mark.parametrize("name", ["m.gguf", "shards/1.safetensors"])
def test_any_cached_weights_serve_offline(name, hub, monkeypatch):
    snapshot = Path(hf_hub_download(MODEL, "config.json")).parent
    (snapshot / name).parent.mkdir(exist_ok=True)
    (snapshot / name).touch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub_client.look_up(MODEL, None).cached == snapshot


def test_a_mirror_without_sizes_or_redirects_serves_a_subfolder(hub, model, reference, tmp_path):
    shutil.move(model, (repository := tmp_path / "repository") / "bf16" / "v1")
    hub.push(repository, "refs/pr/1")
    hub.lists_sizes = hub.redirects = False
    streamq.quantize(f"{URL}@refs/pr/1/bf16/v1/", tmp_path / "out")
    assert weights_of(tmp_path / "out") == weights_of(reference)
    assert streamq.plan(f"{URL}@refs/pr/1/bf16/v1/model-{SHARD}", to="safetensors").source_bytes
    with pytest.raises(streamq.InputError, match="has some in bf16/v1"):
        streamq.plan(f"{URL}@refs/pr/1")


def test_a_mirror_may_list_a_tree_only_by_its_branch(hub, reference, tmp_path):
    hub.lists_sizes = hub.lists_commits = False
    streamq.quantize(MODEL, tmp_path / "out")
    assert weights_of(tmp_path / "out") == weights_of(reference)


def test_a_model_that_the_cache_cannot_hold_is_streamed(
    hub, told, shared_model, reference, monkeypatch, tmp_path
):
    output, size = tmp_path / "out", sum(file.stat().st_size for file in shared_model.iterdir())
    beside = streamq.plan(shared_model, output).disk_bytes

    def streams(free):
        monkeypatch.setattr(LocalFolder, "free_bytes", lambda _: hub_client._SPARE_DISK + free)
        return any("Streaming" in line for line in streamq.plan(MODEL, output).warnings)

    assert not streams(size + beside)
    assert streams(size + beside - 1)
    result = streamq.quantize(MODEL, output)
    assert told == result.warnings[:1]
    assert f"instead of downloading it: {format_size(size)} would go to {tmp_path}" in told[0]
    assert not cached_shards(tmp_path)
    assert weights_of(output) == weights_of(reference)

    shutil.rmtree(output)
    shard = shared_model / f"model-{SHARD}"
    hub_client.download(hub_client.Commit(MODEL, hub.branches["main"]), None, [shard.name])
    assert not streams(size + beside - shard.stat().st_size)
    monkeypatch.setattr(LocalFolder, "device", lambda folder: "cache" in folder.root.name)
    assert not streams(size - shard.stat().st_size)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return generate_as_published(tmp_path_factory.mktemp("experts") / "model", layers=3)


@pytest.mark.slow_except("mlx")
@pytest.mark.parametrize(
    ("name", "options"),
    [("out", {"method": "search"}), ("out.gguf", {"recipe": "Q4_0"})],
    ids=["mlx", "gguf"],
)
def test_many_small_tensors_take_few_requests(name, options, experts, hub, monkeypatch, tmp_path):
    """At a 32nd of the real scale, so the model stands for 1.2 GB and the spool holds half."""
    monkeypatch.setattr(spool, "BLOCK", 4 * MiB)
    monkeypatch.setattr(spool, "LARGEST_SPOOL", 20 * MiB)
    monkeypatch.setattr(spool, "SEGMENT", MiB // 32)
    hub.push(experts)
    size = sum(file.stat().st_size for file in experts.iterdir())
    for folder in ("local", "streamed"):
        (tmp_path / folder).mkdir()
    streamq.quantize(experts, tmp_path / "local" / name, **options)
    interrupt(URL, tmp_path / "streamed" / name, **options)
    assert len(hub.requests) < 20 * 32 * size / 1e9
    hub.requests.clear()
    monkeypatch.setattr("streamq.containers.hub_folder._spools", {})
    assert streamq.quantize(URL, tmp_path / "streamed" / name, workers=4, **options).pieces_resumed
    assert len(hub.requests) < 20 * 32 * size / 1e9
    assert weights_of(tmp_path / "streamed") == weights_of(tmp_path / "local")


def test_the_command_says_why_it_waits(shared_model, tmp_path):
    with hub_of(shared_model) as hub:
        hub.upsets["listing"] = [(429, {"RateLimit": '"api";r=0;t=0'})]
        env = hub.environment | {"HF_HOME": str(tmp_path), "HF_TOKEN": TOKEN}
        done = run("inspect", URL, "--json", env=env)
    assert done.stderr == "note: The Hub limits requests; waiting 1 s.\n"
    assert json.loads(done.stdout)


@pytest.mark.slow
def test_workers_read_the_hub_themselves_and_the_driver_tells_of_their_waits(
    hub, told, experts, monkeypatch, tmp_path
):
    hub.push(experts)
    hub.is_gated = True
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    streamq.quantize(experts, tmp_path / "local", method="rtn")

    def limit(stage, done, total):
        if (stage, done) == ("writing", 0):
            hub.requests.clear()
            hub.upsets["resolve"] = [(429, {"Retry-After": "5"})]

    with Cluster(tmp_path, hub.environment) as cluster:
        cluster.add_worker(threads=2)
        streamq.quantize(URL, tmp_path / "out", method="rtn", client=cluster.client, progress=limit)
    assert weights_of(tmp_path / "out") == weights_of(tmp_path / "local")
    assert [text.partition(": ")[2] for text in told] == ["The Hub limits requests; waiting 6 s."]
    assert hub.count("cdn") <= 3


def test_a_card_is_the_same_however_the_model_is_reached(hub, told, monkeypatch, tmp_path):
    name = MODEL.partition("/")[2]
    folder = generate(tmp_path / name, layers=1, experts=2, hidden=256, width=64, for_gguf=True)
    (folder / "README.md").write_text("---\nlicense: some-licence\n---\n")
    hub.push(folder)

    def made(source):
        streamq.quantize(source, output := tmp_path / "out/m.gguf", recipe="Q8_0", restart=True)
        return output.read_bytes()

    expected = made(folder)
    assert b"some-licence" in expected
    assert made(URL) == expected
    assert made(MODEL) == expected
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert made(MODEL) == expected
    [cached] = tmp_path.glob("cache/*/snapshots/*/README.md")
    cached.unlink()
    assert made(MODEL) == expected
    assert not told
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert b"some-licence" not in made(MODEL)
    assert [f"The cache has no README.md of {MODEL}" in text for text in told] == [True]
