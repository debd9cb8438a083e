"""`release --upload` and --disk, against a Hub on loopback."""

import contextlib
import json
import re
from unittest import mock

import pytest
from support.cluster import Cluster
from support.files import flip_bit
from support.releases import (
    bytes_in,
    change_weight,
    copy_of,
    counted_reads,
    fix_template,
    hub_contents,
    repositories,
    to_release,
)
from support.writable_hub import USER, writable_hub

import streamq
from streamq.engine.writing import Writing
from streamq.releases.hub_repo import STAGING
from streamq.releases.uploads import Uploads

MAKE = "Q8_0,Q4_K_M,mlx-8,mlx-4,W4A16"
DISK, SHARD = 7_000_000, 400_000
GGUF = f"{USER}/Tiny-MoE-GGUF"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return to_release(tmp_path_factory.mktemp("clean"))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return to_release(tmp_path_factory.mktemp("large"), layers=10)


@pytest.fixture
def source(clean, tmp_path):
    return copy_of(clean, tmp_path)


@pytest.fixture
def hub(tmp_path):
    with writable_hub(tmp_path / "hub") as served:
        yield served


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def release(source, out, make=MAKE, **options):
    return streamq.release(source, out, make=make, **{"no_eval": True, "upload": USER} | options)


def weights_on(out):
    return [*out.rglob("*.gguf"), *out.rglob("*.safetensors")]


def but_cards(files):
    return {name: data for name, data in files.items() if not name.endswith("README.md")}


def test_each_folder_becomes_a_private_repository_in_one_commit(hub, source, out):
    result = release(source, out)
    assert hub_contents(hub) == repositories(out)
    assert all(repo.private and len(repo.commits) == 2 for repo in hub.repos.values())
    assert {found.url for found in result.outputs} == {f"{hub.url}/{id}" for id in hub.repos}
    received = hub.received
    release(source, out, public=True)
    assert hub.received == received and not any(repo.private for repo in hub.repos.values())


def test_a_finished_release_is_uploaded_later_but_not_if_it_is_damaged(hub, source, out):
    release(source, out, "Q8_0", upload=None)
    [file] = weights_on(out)
    flip_bit(file, bit := 8 * file.stat().st_size - 99)
    with pytest.raises(streamq.StreamqError, match="is not uploaded, since it has changed"):
        release(source, out, "Q8_0")
    assert not hub.received
    flip_bit(file, bit)
    assert release(source, out, "Q8_0").outputs[0].state == "kept"
    assert hub_contents(hub) == repositories(out)


def test_what_would_stop_the_upload_stops_the_work(hub, source, out):
    with pytest.raises(streamq.InputError, match="neither you nor one of your organizations"):
        release(source, out, upload="stranger")
    hub.push(f"{USER}/Tiny-MoE-W4A16", source, private=True)
    with pytest.raises(streamq.InputError, match="holds weights that streamq did not make"):
        release(source, out)
    assert not out.exists()


def test_an_update_replaces_files_and_removes_those_it_has_no_more(hub, source, out):
    release(source, out, shard_size=SHARD)
    fix_template(source)
    release(source, out, update=True, shard_size=2 * SHARD)
    assert hub_contents(hub) == repositories(out)


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_release_of_three_times_the_disk_keeps_within_it(on_cluster, hub, large, out, tmp_path):
    peaks = []
    hub.on_request = lambda *_: peaks.append(bytes_in(out))
    with contextlib.ExitStack() as stack:
        read, note_stage = stack.enter_context(counted_reads(large))
        client = None
        if on_cluster:
            (cluster := stack.enter_context(Cluster(tmp_path))).add_worker()
            client = cluster.client

        def progress(stage, *_):
            note_stage(stage)
            peaks.append(bytes_in(out))

        result = release(large, out, disk=DISK, method="rtn", progress=progress, client=client)
    assert result.output_bytes > 3 * DISK >= 3 * max(peaks) > DISK
    assert not weights_on(out) and all(STAGING not in repo.branches for repo in hub.repos.values())
    assert read["writing"] < 1.1 * sum(f.stat().st_size for f in large.glob("*.safetensors"))

    uploaded = hub_contents(hub)
    for entry in json.loads((out / "streamq-release.json").read_text())["outputs"]:
        options = {"method": "rtn", "shard_size": entry["shard_size"], "no_eval": True}
        streamq.release(large, tmp_path / "whole", make=_made_by(entry), **options)
    assert but_cards(uploaded) == but_cards(repositories(tmp_path / "whole"))
    assert streamq.verify(out).ok and streamq.status(out).state == "finished"


def _made_by(entry):
    return entry["label"].lower().removesuffix("bit")


def test_nothing_is_removed_that_the_hub_has_not_confirmed(hub, source, out, tmp_path):
    options = {"disk": 3_000_000, "shard_size": SHARD, "make": "Q8_0"}
    hub.misreported = {"Tiny-MoE-Q8_0-00001-of-00007.gguf"}
    with pytest.raises(streamq.StreamqError, match="another checksum"):
        release(source, out, **options)
    done = streamq.status(out).pieces_done
    assert done and hub.repos[GGUF].tree().keys() == {".gitattributes"}
    hub.misreported = set()
    hub.fail("put", "corrupt", after=1)
    with contextlib.suppress(streamq.StreamqError):
        assert release(source, out, **options).outputs[0].pieces_resumed == done
    release(source, out, **options)
    release(source, tmp_path / "whole", "Q8_0", shard_size=SHARD, upload=None)
    assert but_cards(hub_contents(hub)) == but_cards(repositories(tmp_path / "whole"))


def test_files_that_the_hub_lost_meanwhile_are_made_again(hub, source, out, tmp_path):
    options = {"disk": 3_000_000, "shard_size": SHARD, "make": "Q8_0,mlx-8"}
    hub.fail("commit", 403, after=2)
    with pytest.raises(streamq.InputError, match="forbids"):
        release(source, out, **options)
    with pytest.raises(streamq.InputError, match=f"Give --upload {USER}"):
        release(source, out, **options | {"upload": None, "disk": None})
    del hub.repos[GGUF].branches[STAGING]
    release(source, out, **options)
    release(source, tmp_path / "whole", "Q8_0,mlx-8", shard_size=SHARD, upload=None)
    assert but_cards(hub_contents(hub)) == but_cards(repositories(tmp_path / "whole"))

    del hub.repos[GGUF]
    assert "it is missing" in {each.problem for each in streamq.verify(out).damaged}
    release(source, out, **options)
    assert but_cards(hub_contents(hub)) == but_cards(repositories(tmp_path / "whole"))


@pytest.mark.parametrize("change", [fix_template, change_weight])
def test_an_update_works_from_files_that_are_only_on_the_hub(
    change, hub, source, out, tmp_path, monkeypatch
):
    options = {"shard_size": SHARD, "make": "Q8_0,mlx-8", "method": "rtn"}
    release(source, out, disk=3_000_000, **options)
    first, commits = hub.received, len(hub.repos[GGUF].commits)
    change(source)
    result = release(source, out, disk=3_000_000, update=True, **options)
    assert {o.pieces - o.pieces_resumed for o in result.outputs} == {int(change is change_weight)}
    assert hub.received - first < first / 4 and not weights_on(out)
    assert [each.branch for each in hub.repos[GGUF].commits[commits:]].count("main") == 1
    release(source, tmp_path / "fresh", upload=None, **options)
    ours, fresh = hub_contents(hub), repositories(tmp_path / "fresh")
    assert ours.keys() == fresh.keys()
    assert all(ours[name] == fresh[name] for name in ours if name.endswith(("gguf", "tensors")))
    assert streamq.verify(out).ok


def test_an_update_that_stops_after_sending_a_file_goes_on(hub, source, out):
    options = {"shard_size": SHARD, "make": "Q8_0", "disk": 3_000_000}
    release(source, out, **options)
    old = hub_contents(hub)
    fix_template(source)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Writing, "finish", mock.Mock(side_effect=KeyboardInterrupt))
        release(source, out, update=True, **options)
    assert hub_contents(hub) == old
    assert release(source, out, update=True, **options).outputs[0].state == "updated"
    assert streamq.verify(out).ok and hub_contents(hub) != old


def test_a_hub_source_is_streamed_and_its_fix_fetches_no_weight(hub, source, out, tmp_path):
    hub.push("maker/Tiny-MoE", source)
    options = {"shard_size": SHARD, "make": "mlx-8", "disk": 3_000_000}
    release("maker/Tiny-MoE", out, **options)
    assert not list((hub.folder / "home").rglob("*.safetensors"))
    fix_template(fixed := copy_of(source, tmp_path / "fixed"))
    commit, stages = hub.push("maker/Tiny-MoE", fixed), set()
    release("maker/Tiny-MoE", out, update=True, progress=lambda s, *_: stages.add(s), **options)
    assert not stages & {"checking the source", "writing", "estimating importance"}
    card = hub_contents(hub)["Tiny-MoE-MLX-8bit/README.md"].decode()
    assert "maker/Tiny-MoE" in card and commit in card


def test_a_disk_that_is_too_small_names_one_that_serves(hub, source, out):
    with pytest.raises(streamq.InputError, match=r"Give --disk (\d+MiB)") as refusal:
        release(source, out, "Q8_0", disk="1MB", shard_size="10MB")
    assert not out.exists()
    release(
        source,
        out,
        "Q8_0",
        disk=re.search(r"--disk (\d+MiB)", str(refusal.value))[1],
        shard_size="10MB",
    )
    assert not weights_on(out)


def test_disk_added_later_frees_it(hub, source, out):
    release(source, out, "Q8_0")
    whole = hub_contents(hub)
    release(source, out, "Q8_0", disk="1GB")
    assert not weights_on(out) and hub_contents(hub) == whole


def test_one_lost_file_is_repaired_and_sent_again(hub, source, out):
    options = {"shard_size": SHARD, "make": "mlx-8", "disk": 3_000_000}
    release(source, out, **options)
    whole, [repo] = hub_contents(hub), hub.repos.values()
    files = dict(repo.at("main").files)
    del files[max(name for name in files if name.endswith("tensors"))]
    repo.commit("main", "Delete", files)
    with pytest.raises(streamq.StreamqError, match="--repair"):
        release(source, out, **options)
    assert streamq.verify(out, source=source, repair=True).ok
    release(source, out, **options)
    assert hub_contents(hub) == whole
    change_weight(source)
    assert streamq.verify(out, source=source).source_differences


def test_a_card_that_was_edited_on_the_hub_stays(hub, source, out, tmp_path):
    release(source, out, "Q8_0")
    card = out / "Tiny-MoE-GGUF/README.md"
    for _ in range(2):  # Edited here, it is uploaded.
        card.write_text(card.read_text() + "Mine.\n")
        release(source, out, "Q8_0")
        assert hub_contents(hub) == repositories(out)
    (edit := tmp_path / "edit").mkdir()
    (edit / "README.md").write_text("Edited there.")
    hub.push(GGUF, edit)
    result = release(source, out, "Q4_0")
    assert hub.repos[GGUF].tree()["README.md"].read_text() == "Edited there."
    assert any("edited there" in warning for warning in result.warnings)


def test_an_output_that_only_the_hub_has_left_is_named_and_kept(hub, source, out):
    release(source, out, "Q8_0,Q4_0")
    for file in out.glob("*/*-Q4_0.gguf*"):
        file.unlink()
    release(source, out, "Q8_0", upload=None)
    assert any(
        "also has Tiny-MoE-Q4_0.gguf" in each for each in release(source, out, "Q8_0").warnings
    )
    assert sum("Q4_0" in name for name in hub.repos[GGUF].tree()) == 2


def test_an_update_copies_from_files_that_were_only_staged(hub, source, out):
    options = {"shard_size": SHARD, "make": "Q8_0", "disk": 3_000_000}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Uploads, "publish", mock.Mock(side_effect=KeyboardInterrupt))
        release(source, out, **options)
    fix_template(source)
    [found] = release(source, out, update=True, **options).outputs
    assert found.pieces_resumed == found.pieces and streamq.verify(out, source=source).ok


def test_a_renamed_licence_replaces_the_old_one(hub, source, out):
    release(source, out, "Q8_0,mlx-8")
    (source / "LICENSE").rename(source / "LICENSE.txt")
    (source / "README.md").write_text("---\nlicense: mit\n---\n")
    release(source, out, "Q8_0,mlx-8", update=True)
    assert hub_contents(hub) == repositories(out) and not list(out.glob("*/LICENSE"))
    assert "license: mit" in (out / "Tiny-MoE-GGUF/README.md").read_text()
