"""`release` on a disk: each output is that of its own job, from one read."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from support.cluster import Cluster
from support.commands import run, run_json
from support.files import contents, flip_bit
from support.gguf_sources import write_imatrix
from support.quantized_sources import deepseek_v3, requantized
from support.releases import change_weight, copy_of, counted_reads, fix_template, to_release
from support.servers import WebServer, serving

import streamq
from streamq.api import release_run
from streamq.cli.main import main
from streamq.engine import makers
from streamq.planning.options import Options

OWN_JOBS = {
    "Q4_K_M": ("Tiny-MoE-GGUF/Tiny-MoE-Q4_K_M.gguf", {"recipe": "Q4_K_M"}),
    "q8_0": ("Tiny-MoE-GGUF/Tiny-MoE-Q8_0.gguf", {"recipe": "Q8_0"}),
    "mlx-4": ("Tiny-MoE-MLX-4bit", {"bits": 4}),
    "mlx-4.2bpw": ("Tiny-MoE-MLX-4.2bpw", {"bpw": 4.2}),
    "W4A16": ("Tiny-MoE-W4A16", {"recipe": "W4A16"}),
    "NVFP4A16": ("Tiny-MoE-NVFP4A16", {"recipe": "NVFP4A16"}),
    "FP8_BLOCK": ("Tiny-MoE-FP8-block", {"recipe": "FP8_BLOCK"}),
}
FEW = "Q4_K_M,mlx-4,W4A16"
PAGES = ("README.md", "quality.svg", "report.html", "streamq-release.json", "-GGUF/LICENSE")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return to_release(tmp_path_factory.mktemp("clean"))


@pytest.fixture
def source(clean, tmp_path):
    return copy_of(clean, tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def release(source, out, make=FEW, **options):
    return streamq.release(source, out, make=make, **{"no_eval": True} | options)


def outputs_in(folder):
    return {name: data for name, data in contents(folder).items() if not name.endswith(PAGES)}


def assert_as_own_jobs(source, out, make, **options):
    for path, own in map(OWN_JOBS.get, make.split(",")):
        streamq.quantize(source, out.with_name("own") / path, **own, **options)
    assert outputs_in(out) == outputs_in(out.with_name("own"))


def weight_bytes(source):
    return sum(file.stat().st_size for file in source.glob("*.safetensors"))


@pytest.mark.parametrize("kind", ["bf16", "fused", "fp8", "small pieces"])
def test_each_output_is_that_of_its_own_job_from_one_read(kind, out, tmp_path, request):
    source = to_release(tmp_path, fused=kind == "fused")
    make = ",".join(OWN_JOBS) if kind != "fused" else "Q4_K_M,q8_0,mlx-4"
    if kind == "fp8":
        requantized(source, deepseek_v3)
    if kind == "small pieces":
        request.getfixturevalue("small_pieces")
    with counted_reads(source) as (read, progress):
        result = release(source, out, make, progress=progress)
    assert 0.99 < read["writing"] / weight_bytes(source) < 1.02
    assert read["estimating importance"] < 1.1 * weight_bytes(source)
    assert {found.state for found in result.outputs} == {"made"}
    assert_as_own_jobs(source, out, make)
    assert not list(out.rglob("*streamq-work"))


def test_methods_and_an_imatrix_reach_every_output(source, out, tmp_path):
    plain = streamq.quantize(source, tmp_path / "plain.gguf", recipe="Q8_0").output
    write_imatrix(imatrix := tmp_path / "imatrix.gguf", plain)
    release(source, out, "Q4_K_M,W4A16", imatrix=imatrix)
    assert_as_own_jobs(source, out, "Q4_K_M,W4A16", imatrix=imatrix)
    card = (out / "Tiny-MoE-GGUF/README.md").read_text()
    assert "--imatrix imatrix.gguf" in card and str(tmp_path) not in card
    assert streamq.verify(out, source=source, imatrix=imatrix).ok


def test_the_cards_command_makes_the_same_output(source, out, tmp_path, monkeypatch):
    release(source, out, group_size=32, override_kv="general.author=str:A b")
    monkeypatch.chdir(tmp_path)
    for entry in json.loads((out / "streamq-release.json").read_text())["outputs"]:
        with pytest.raises(SystemExit, match="0"):
            main(["quantize", source.name, f"own/{entry['path']}", *entry["flags"]])
    assert outputs_in(out) == outputs_in(tmp_path / "own")


def test_a_url_gives_the_same_release(source, out, tmp_path):
    release(source, out)
    with serving(WebServer(tmp_path)) as port:
        release(f"http://127.0.0.1:{port}/{source.name}", tmp_path / "remote")
    assert contents(tmp_path / "remote") == contents(out)


def test_a_cluster_gives_the_same_release(source, out, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.add_worker(threads=2)
        release(source, out, client=cluster.client)
        fix_template(source)
        release(source, out, client=cluster.client, update=True)
    release(source, tmp_path / "threads")
    assert contents(out) == contents(tmp_path / "threads")


def test_a_dry_run_gives_every_size_and_writes_nothing(source, out):
    planned = release(source, out, make := f"{FEW},mlx-4.2bpw", dry_run=True)
    assert not out.exists() and {found.state for found in planned.outputs} == {"planned"}
    made = release(source, out, make)
    sizes = [{each.path: each.output_bytes for each in r.outputs} for r in (planned, made)]
    assert sizes[0] == sizes[1]
    assert made.output_bytes < sum(map(len, contents(out).values())) < planned.disk_bytes


def test_a_longer_list_makes_only_what_is_new(source, out, tmp_path):
    release(source, out, "Q4_K_M,mlx-4")
    stamps = {path: path.stat().st_mtime_ns for path in out.glob("*/*") if path.name != "README.md"}
    with counted_reads(source) as (read, progress):
        result = release(source, out, "W4A16", progress=progress)
    assert read.keys() == {"", "writing"}
    assert {each.label: each.state for each in result.outputs} == {
        "Q4_K_M": "kept",
        "MLX-4bit": "kept",
        "W4A16": "made",
    }
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    release(source, tmp_path / "at once")
    assert contents(out) == contents(tmp_path / "at once")


def test_an_update_after_a_template_fix_equals_a_fresh_release(source, out, tmp_path, monkeypatch):
    release(source, out)
    fix_template(source)
    with pytest.raises(streamq.InputError, match="--update redoes"):
        release(source, out, "q8_0")
    with monkeypatch.context() as patch:
        patch.setattr(makers.Encode, "make", lambda *_: pytest.fail("it encoded a weight"))
        result = release(source, out, "mlx-4", update=True)
    assert [(o.state, o.pieces - o.pieces_resumed) for o in result.outputs] == [("updated", 0)] * 3
    release(source, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_changed_shard_is_checked_once_for_all_outputs(source, out):
    release(source, out)
    file = change_weight(source)
    with counted_reads(source) as (read, progress):
        result = release(source, out, f"{FEW},q8_0", update=True, progress=progress)
    assert read["checking the source"] <= file.stat().st_size
    assert sorted(o.pieces - o.pieces_resumed for o in result.outputs)[:3] == [1, 1, 1]
    assert streamq.verify(out, source=source).ok
    assert "importance from an earlier one" in (out / "Tiny-MoE-W4A16/README.md").read_text()


def test_outputs_whose_plans_outgrow_the_cap_take_turns(source, out):
    alone = max(
        streamq.plan(source, **OWN_JOBS[n][1], workers=1).memory_bytes for n in FEW.split(",")
    )
    result = release(source, out, memory=alone)
    assert result.memory_bytes <= alone and "The source is read 3 times" in result.notes[-1]
    assert_as_own_jobs(source, out, FEW)


def test_a_file_over_the_hubs_limit_is_split(source, out, monkeypatch):
    monkeypatch.setattr(release_run, "LARGEST_FILE", 1_200_000)
    release(source, out, "q8_0")
    assert len(splits := list(out.glob("*/Tiny-MoE-Q8_0-0000?-of-0000?.gguf"))) > 1
    assert max(path.stat().st_size for path in splits) < 1_250_000  # Headers come on top.
    monkeypatch.undo()
    assert release(source, out, "q8_0").outputs[0].state == "kept"


def test_ladders_sizes_and_recipe_files(source, out, tmp_path):
    (recipe := tmp_path / "my mix, v2.toml").write_text(streamq.recipe(source, bits=5).toml)
    result = release(source, out, ["gguf, mlx,Q4_K_M", "2MB", recipe], dry_run=True, method="rtn")
    assert {found.label for found in result.outputs} == {
        *("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_XS", "Q3_K_M", "Q2_K", "2MB", "MLX-my-mix-v2"),
        *(f"MLX-{bits}bit" for bits in (3, 4, 5, 6, 8)),
    }
    assert any("Q2_K in place of IQ2_M" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make": "Q4_K_N"}, "Did you mean Q4_K_"),
        ({"make": " , "}, "lists nothing"),
        ({"make": "mlx-7"}, "MLX-7bit: --bits 7"),
        ({"make": "Q8_0,gguf-1KB"}, "1KB: .* does not fit"),
        ({"make": "gguf,IQ2_M", "method": "rtn"}, "IQ2_M: .* needs importance"),
        (
            {"make": "mlx-4", "override_kv": "a.b=int:1"},
            "No output of --make takes that --override-kv",
        ),
        ({"name": "../up"}, "cannot be part of a name"),
        ({"base_model": "no owner"}, "is not a Hub id"),
        ({"disk": "1GB"}, "Give --upload"),
        ({"public": True}, "is for --upload"),
        ({"eval_tokens": 9}, "--no-eval scores nothing"),
        ({"memory": "20MiB"}, "The smallest cap"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, clean, out):
    with pytest.raises(streamq.InputError, match=message):
        release(clean, out, **options)
    assert not out.exists()


def test_only_a_new_folder_or_a_release_is_written_to(source, out):
    with pytest.raises(streamq.InputError, match="overlaps the source"):
        release(source, source / "out")
    with pytest.raises(streamq.InputError, match="a release is a folder"):
        release(source, out / "m.gguf")
    out.mkdir()
    (out / "README.md").write_text("mine")
    with pytest.raises(streamq.InputError, match="did not write"):
        release(source, out)


def test_a_record_cannot_point_outside(source, out):
    release(source, out, "mlx-4")
    record = out / "streamq-release.json"
    record.write_text(record.read_text().replace('"Tiny-MoE-MLX-4bit"', '"../Tiny-MoE"'))
    with pytest.raises(streamq.InputError, match="outside the release"):
        release(source, out, "mlx-4", restart=True)
    record.write_text("")
    assert release(source, out, "mlx-4").outputs[0].state == "kept"


def test_an_edited_card_stays(source, out):
    release(source, out, "mlx-4")
    card = out / "Tiny-MoE-MLX-4bit/README.md"
    card.write_text(mine := card.read_text().replace("# ", "# My ", 1))
    result = release(source, out, "mlx-4,W4A16", restart=True)
    assert card.read_text() == mine and any(str(card) in each for each in result.warnings)
    assert "W4A16" in (out / "README.md").read_text()


def test_a_deleted_output_leaves_the_cards_or_is_made_again(source, out):
    release(source, out)
    whole = contents(out)
    shutil.rmtree(out / "Tiny-MoE-W4A16")
    (out / OWN_JOBS["Q4_K_M"][0]).unlink()
    assert len(streamq.verify(out).damaged) > 1
    release(source, out, "Q4_K_M")
    assert "W4A16" not in (out / "README.md").read_text()
    release(source, out)
    assert contents(out) == whole


def test_the_card_has_the_licence_and_the_base_model(source, out):
    release(source, out, base_model="maker/Tiny-MoE")
    for folder in ("Tiny-MoE-GGUF", "Tiny-MoE-MLX-4bit", "Tiny-MoE-W4A16"):
        card = ModelCard.load(out / folder / "README.md")
        stated = card.data.to_dict()
        assert (stated["license"], stated["base_model_relation"]) == ("apache-2.0", "quantized")
        assert "maker/Tiny-MoE" in str(stated["base_model"]) and "--no-eval" in card.text
        assert (out / folder / "LICENSE").read_text() == "The terms.\n"


def test_verify_status_and_report_take_the_folder(source, out):
    def stop(stage, done, total):
        if stage == "writing" and done:
            assert streamq.status(out).state == "running"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        release(source, out, progress=stop)
    status = streamq.status(out)
    assert {status.state, *(each.state for each in status.outputs)} == {"interrupted"}
    with pytest.raises(streamq.StreamqError, match="is unfinished"):
        streamq.verify(out)
    assert sum(each.pieces_resumed for each in release(source, out).outputs) == status.pieces_done
    assert streamq.status(out).state == "finished"
    assert "Q4_K_M" in Path(streamq.report(out).file).read_text()

    file = "Tiny-MoE-W4A16/model.safetensors"
    flip_bit(out / file, 8 * (out / file).stat().st_size - 1)
    assert [each["file"] for each in run_json("verify", out, expect=1)["damaged"]] == [file]
    assert streamq.verify(out, source=source, repair=True).ok


def test_without_torch_the_card_says_that_nothing_was_scored(source, out, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    ending = run("release", source, out, "--make", "mlx-4", env={"PYTHONPATH": str(tmp_path)})
    assert "Nothing was scored" in ending.stdout and "pip install" in ending.stdout
    assert "needs torch" in (out / "Tiny-MoE-MLX-4bit/README.md").read_text()
    assert not list(out.rglob("*.svg"))


def test_the_function_and_its_command_know_the_same_options():
    parameters = inspect.signature(streamq.release).parameters
    flags = {flag.name for flag in main.commands["release"].params}
    assert flags - {"as_json"} == parameters.keys() - {"client", "progress"}
    for field in dataclasses.fields(Options):
        if field.name in parameters and field.name not in ("source", "output"):
            assert parameters[field.name].default == field.default


def test_another_model_does_not_inherit_the_name_or_the_licence(source, out, tmp_path):
    release(source, out, "q8_0", base_model="maker/Tiny-MoE")
    other = shutil.copytree(source, tmp_path / "Other", ignore=shutil.ignore_patterns("[RL][EI]*"))
    with pytest.raises(streamq.InputError, match="holds a release of Tiny-MoE"):
        release(other, out, "q8_0", restart=True)
    release(other, out, "q8_0", restart=True, name="Tiny-MoE")
    card = ModelCard.load(out / "Tiny-MoE-GGUF/README.md").data
    assert not (card.license or card.base_model or list(out.glob("*/LICENSE")))


def test_an_output_and_its_command_keep_what_a_later_run_leaves_out(source, out):
    release(
        source, out, "Q4_K_M", method="rtn", override_kv="general.author=str:Me", shard_size="1MB"
    )
    fix_template(source)
    release(source, out, "Q4_K_M,mlx-4", update=True)
    card = (out / "Tiny-MoE-GGUF/README.md").read_text()
    assert all(
        each in card for each in ("--method rtn", "general.author=str:Me", "--shard-size 1MB")
    )
    assert b"general.author" in next(out.glob("*/*-00001-of-*.gguf")).read_bytes()


@pytest.mark.parametrize("change", [fix_template, change_weight])
def test_an_update_starts_unfinished_outputs_again(change, source, out, tmp_path):
    def stop(stage, done, total):
        if stage == "writing" and done == total:
            raise KeyboardInterrupt

    release(source, out, "Q4_K_M", method="rtn")
    with pytest.raises(KeyboardInterrupt):
        release(source, out, method="rtn", progress=stop)
    change(source)
    states = [found.state for found in release(source, out, method="rtn", update=True).outputs]
    assert sorted(states) == ["made", "made", "updated"]
    assert streamq.verify(out, source=source).ok
