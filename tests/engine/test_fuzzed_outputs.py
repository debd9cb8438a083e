"""Damage to what streamq itself stored never gives a wrong output, or touches anything else."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.files import contents
from support.fuzzing import fuzz, mutate_bytes, mutate_json, take_turns
from support.gguf_sources import gguf_ready
from support.interrupting import interrupt
from support.sealed import sealed_line, sealed_manifest, unsealed_manifest

import streamq
from streamq import api, report
from streamq.containers.local_folder import LocalFolder
from streamq.engine.chosen_parts import ChosenParts
from streamq.engine.runners.threads import ThreadRunner
from streamq.engine.stage import KeptWorkspace
from streamq.engine.state.job_record import RECORD, WORK
from streamq.engine.state.lock import Fence
from streamq.engine.state.manifest import MANIFEST
from streamq.engine.stores.finished import open_finished

STORED = Path(__file__).parents[1] / "stored/version-1"
SOURCE = STORED / "source"
OPTIONS = {"bits": 3, "group_size": 32, "method": "rtn", "workers": 1}
NVFP4 = {"recipe": STORED / "global-scales" / MANIFEST, "workers": 1}


def weights_of(output):
    return {name: data for name, data in contents(output).items() if MANIFEST not in name}


def fuzz_file(name, sample, file, mutate, use, cases, tmp_path):
    """`use` gets a copy of `sample` with one file changed, and must leave its neighbour alone."""
    [path] = sample.glob(file)
    scene = tmp_path / "scene"

    def attempt(data):
        shutil.rmtree(scene, ignore_errors=True)
        output = shutil.copytree(sample, scene / sample.name)
        (output / path.relative_to(sample)).write_bytes(data)
        (scene / "escaped").write_text("mine")
        try:
            use(output)
        finally:
            assert {path.name for path in scene.iterdir()} <= {"escaped", output.name}
            assert (scene / "escaped").read_text() == "mine"

    fuzz(name, path.read_bytes(), mutate, attempt, cases)


def resuming(options, tmp_path, restart=False, suffix=""):
    streamq.quantize(SOURCE, whole := tmp_path / f"whole{suffix}", **options)

    def quantize(output, **more):
        streamq.quantize(SOURCE, output, **options, **more)
        assert weights_of(output) == weights_of(whole)
        assert streamq.verify(output, workers=1).ok

    def use(output):
        take_turns(
            lambda: api.status(output),
            lambda: quantize(output),
            lambda: restart and quantize(output, restart=True),
        )

    return use


def mutate_journal(sample, data, rng):
    if rng.random() < 0.2:
        return mutate_bytes(data, rng)
    lines = data.splitlines()
    at = rng.randrange(len(lines))
    receipt = json.loads(lines[at].partition(b" ")[2])
    if rng.random() < 0.3:
        [job] = (sample / WORK).glob("job-*")
        receipt[6] = [f"{WORK}/{job.name}/00000.part", 0, 64]  # As if a cluster had staged it.
    lines[at] = sealed_line(mutate_json(json.dumps(receipt).encode(), rng))
    return b"\n".join(lines) + b"\n"


@pytest.mark.parametrize("suffix", ["", ".zarr"])
@pytest.mark.parametrize("file", [f"{WORK}/job-*/journal-*1", RECORD])
def test_an_unfinished_job(file, suffix, tmp_path):
    interrupt(SOURCE, sample := tmp_path / f"out{suffix}", **OPTIONS)
    mutate = mutate_json if file == RECORD else partial(mutate_journal, sample)
    use = resuming(OPTIONS, tmp_path, file == RECORD, suffix)
    fuzz_file(f"{file} of out{suffix}", sample, file, mutate, use, 15, tmp_path)


def test_the_journal_of_peaks(tmp_path):
    interrupt(SOURCE, sample := tmp_path / "out", share=0.1, **NVFP4)
    file, use = f"{WORK}/job-*/peaks/journal-*1", resuming(NVFP4, tmp_path)
    fuzz_file("peaks", sample, file, partial(mutate_journal, sample), use, 15, tmp_path)


def mutate_manifest(data, rng):
    if rng.random() < 0.05:
        return mutate_bytes(data, rng)
    value = json.loads(unsealed_manifest(data))
    key = rng.choice([None, "outputs", "outputs", "outputs", "files", "tensors", "settings"])
    if key is None:
        return sealed_manifest(mutate_json(json.dumps(value).encode(), rng))
    text = mutate_json(json.dumps(value[key]).encode(), rng)
    return sealed_manifest(json.dumps(value | {key: "?"}).encode().replace(b'"?"', text))


def reading(source, options, whole, tmp_path, inner=""):
    """All that can be done with a finished output."""
    expected, exported = weights_of(whole), tmp_path / "exported"

    def read_arrays(output):
        arrays = streamq.open(output)
        for array in [arrays[name] for name in arrays][::5]:
            array.compute(scheduler="sync")

    def export(output):
        shutil.rmtree(exported, ignore_errors=True)
        streamq.export(output, exported / inner, workers=1)
        assert streamq.verify(exported / inner, workers=1).ok
        weights = [name for name in expected if name.endswith((".safetensors", ".gguf"))]
        assert all(contents(exported).get(name) in (expected[name], None) for name in weights)

    def use(folder):
        output = folder / inner
        take_turns(
            lambda: (api.status(output), api.inspect(output), read_arrays(output)),
            lambda: report(output, tmp_path / "report.html"),
            lambda: export(output),
            lambda: streamq.quantize(source, output, **options),
            lambda: streamq.verify(output, source=source, repair=True, workers=1),
        )

    return use


@pytest.mark.parametrize(
    ("name", "whole", "options"),
    [("finished.zarr", "finished", OPTIONS), ("global-scales", "global-scales", NVFP4)],
)
def test_a_manifest(name, whole, options, tmp_path):
    use = reading(SOURCE, options, STORED / whole, tmp_path)
    fuzz_file(f"manifest of {name}", STORED / name, MANIFEST, mutate_manifest, use, 20, tmp_path)


def test_the_manifest_of_a_gguf_file(tmp_path):
    source = gguf_ready(tmp_path / "source", layers=1, experts=2, hidden=64, width=32)
    options, sample = {"recipe": "Q8_0", "workers": 1}, tmp_path / "out"
    streamq.quantize(source, sample / "m.gguf", **options)
    use = reading(source, options, sample, tmp_path, "m.gguf")
    fuzz_file("manifest of GGUF", sample, f"*{MANIFEST}", mutate_manifest, use, 15, tmp_path)


def meaning(path):
    """Spacing and the order of keys make no difference."""
    try:
        return json.dumps(json.loads(path.read_bytes()), sort_keys=True)
    except (ValueError, RecursionError):
        return None


def mutate_root(data, rng):
    root = json.loads(data)
    if rng.random() < 0.3:
        return mutate_json(data, rng)
    note = mutate_json(root["attributes"]["streamq"].encode(), rng)
    root["attributes"]["streamq"] = note.decode(errors="replace")
    return json.dumps(root).encode()


@pytest.mark.parametrize(
    ("file", "mutate"), [("zarr.json", mutate_root), ("lm_head.scales/zarr.json", mutate_json)]
)
def test_the_metadata_of_a_store(file, mutate, tmp_path):
    """With no manifest, the root's note is all that says what the job was."""
    sample = STORED / "finished.zarr"

    def use(output):
        intact = meaning(output / file) == meaning(sample / file)
        assert streamq.verify(output, workers=1).ok == intact
        (output / MANIFEST).unlink()
        assert streamq.verify(output, source=SOURCE, repair=True, workers=1).ok
        assert (output / "lm_head.weight/c.0.0").exists()

    fuzz_file(file, sample, file, mutate, use, 10, tmp_path)


def test_the_record_of_a_tuned_layer(tmp_path):
    finished = open_finished(LocalFolder(STORED / "finished"))
    layout, output = finished.store.layout, LocalFolder(tmp_path)
    output.make_folder(WORK)
    matrix = SimpleNamespace(numbers=layout.numbers(0), weight=SimpleNamespace(source_bytes=1))
    output.create("fence", b"1")
    place = KeptWorkspace(
        ThreadRunner(1, None), output, {}, fence=Fence(output, "fence"), subfolder="tuning"
    )
    tuned = [finished.store.folder.read(slot) for slot in finished.store.slots(0)]
    parts = ChosenParts(place, layout, {0: [matrix]}, "source")
    parts.write(matrix, tuned)
    parts.commit(0)
    path = tmp_path / "tuning/layer-0"

    def attempt(data):
        path.write_bytes(data)
        again = ChosenParts(place, layout, {0: [matrix]}, "source")
        if again.remaining:
            raise streamq.InputError("The layer would be tuned again.")
        assert list(map(bytes, again.read(matrix))) == list(map(bytes, tuned))

    def mutate(data, rng):
        return sealed_line(mutate_json(data.partition(b" ")[2], rng))

    fuzz("tuned layer", path.read_bytes(), mutate, attempt, 200)
