"""Journals, job records and manifests whose checksums fit, but whose contents cannot be true."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import contents, edit_json, edit_tensors, looks_finished
from support.gguf_sources import gguf_ready
from support.interrupting import interrupt
from support.sealed import edit_manifest, sealed_line, sealed_manifest

import streamq
from streamq.api import status
from streamq.codecs import CODECS
from streamq.engine.state.job_record import RECORD, WORK
from streamq.engine.state.manifest import MANIFEST, _is_grid
from streamq.planning import pieces

STORED = Path(__file__).parents[1] / "stored/version-1"
SOURCE = STORED / "source"
OPTIONS = {"bits": 3, "group_size": 32, "method": "rtn"}
DEEP = b"[" * 100_000 + b"]" * 100_000


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (0, b"16"),
        (0, b"-1"),
        (0, b"1" * 30),
        (2, b"[]"),
        (2, b'["\xff"]'),
        (4, b"-1"),
        (4, b"1e308"),
        (5, b"1e-320"),
        (6, b'["../outside", 0, 1]'),
        (6, b'["\\u0000", 0, 1]'),
        pytest.param(6, b"null, 0, 0, 0, " + DEEP, id="deep"),
    ],
)
def test_an_impossible_receipt_only_costs_its_piece(field, value, tmp_path):
    output = shutil.copytree(STORED / "interrupted", tmp_path / "out")
    done, [journal] = status(output).pieces_done, output.glob(f"{WORK}/job-*/journal-*")
    first, *others = journal.read_bytes().splitlines()
    fields = [json.dumps(each).encode() for each in json.loads(first.partition(b" ")[2])]
    fields[field] = value
    journal.write_bytes(b"\n".join([sealed_line(b"[%b]" % b",".join(fields)), *others]))
    assert streamq.quantize(SOURCE, output, **OPTIONS).pieces_resumed == done - 1
    streamq.quantize(SOURCE, tmp_path / "whole", **OPTIONS)
    assert contents(output) == contents(tmp_path / "whole")


def test_lost_peaks_cannot_hide_a_change_to_a_shared_scale(tmp_path):
    """k_proj is written, and v_proj, whose peak it shares, is not."""
    source, output = shutil.copytree(SOURCE, tmp_path / "source"), tmp_path / "out"
    options = {"recipe": STORED / "global-scales" / MANIFEST}
    values = "model.layers.0.self_attn.v_proj.weight"
    edit_tensors(source, lambda tensors: None)
    streamq.quantize(source, tmp_path / "whole", **options)
    interrupt(source, output, share=0.7, **options)
    [peaks] = output.glob(f"{WORK}/job-*/peaks")
    shutil.rmtree(peaks)
    shutil.copytree(output, tmp_path / "same")
    streamq.quantize(source, tmp_path / "same", **options)
    assert contents(tmp_path / "same") == contents(tmp_path / "whole")

    edit_tensors(source, lambda tensors: np.put(tensors[values], 0, 50))
    with pytest.raises(streamq.InputError, match="other peaks"):
        streamq.quantize(source, output, **options)


def test_a_record_cannot_have_the_jobs_own_chunks_removed(tmp_path):
    interrupt(SOURCE, output := tmp_path / "out.zarr", **OPTIONS)
    edit_json(output / RECORD, lambda record: record["inherited"].update(arrays=["lm_head.scales"]))
    with pytest.raises(streamq.InputError, match=r"job\.json is damaged"):
        streamq.quantize(SOURCE, output, **OPTIONS)
    assert not looks_finished(output)


@pytest.mark.parametrize("restart", [False, True])
def test_a_record_cannot_delete_through_a_link(restart, tmp_path):
    output = shutil.copytree(STORED / "interrupted", tmp_path / "out")
    (tmp_path / "notes").write_text("mine")
    (output / "link").symlink_to(tmp_path)
    claim = {"files": ["link", "link/notes"], "arrays": []}
    change = {"owned": claim, "publishing": True} if restart else {"inherited": claim}
    edit_json(output / RECORD, lambda record: record.update(change, cleared=False))
    with pytest.raises(streamq.InputError, match="link"):
        streamq.quantize(SOURCE, output, restart=restart, **OPTIONS)
    assert (tmp_path / "notes").exists()


def test_a_manifest_cannot_claim_the_neighbour_of_a_gguf_file(tmp_path):
    source = gguf_ready(tmp_path / "source", layers=1, experts=2, hidden=64, width=32)
    streamq.quantize(source, tmp_path / "m.gguf", recipe="BF16")
    (tmp_path / "m.gguf.bak").write_text("mine")
    claim = {"name": "bak", "size": 4, "checksum": "0" * 16}
    edit_manifest(tmp_path / f"m.gguf.{MANIFEST}", lambda found: found["files"].append(claim))
    with pytest.raises(streamq.InputError, match=r"claims .*m\.gguf\.bak"):
        streamq.quantize(source, tmp_path / "m.gguf", recipe="BF16", restart=True)
    assert (tmp_path / "m.gguf.bak").exists()


IMPOSSIBLE = {
    "a tensor left out": lambda m: m["outputs"].pop(),
    "a tensor twice": lambda m: m["outputs"].append(m["outputs"][0]),
    "a part moved": lambda m: m["outputs"][0]["parts"][0].update(offset=3316),
    "a part in a side file": lambda m: m["outputs"][0]["parts"][0].update(file="config.json"),
    "pieces that are no runs": lambda m: m["outputs"][0].update(piece_shape=[16, 64]),
    "a negative size": lambda m: m["files"][1].update(size=-1),
    "a longer weight file": lambda m: m["files"][0].update(size=2**40),
    "a file twice": lambda m: m["files"].append(m["files"][1]),
    "a file in the work folder": lambda m: m["files"][1].update(name=RECORD),
    "a negative error": lambda m: m["outputs"][0]["error"].update(relative=-1),
    "nothing": lambda m: m.update(files=[], outputs=[]),
}


@pytest.mark.parametrize("fault", IMPOSSIBLE)
def test_an_impossible_manifest_is_not_exported(fault, tmp_path):
    store = shutil.copytree(STORED / "finished.zarr", tmp_path / "store.zarr")
    edit_manifest(store / MANIFEST, IMPOSSIBLE[fault])
    with pytest.raises(streamq.InputError, match="contradict"):
        streamq.export(store, tmp_path / "out")


@pytest.mark.parametrize("file", [RECORD, MANIFEST, "zarr.json"])
def test_deep_nesting_is_damage(file, tmp_path):
    (tmp_path / WORK).mkdir()
    (tmp_path / file).write_bytes(sealed_manifest(b'{"deep":%b}' % DEEP))
    with pytest.raises(streamq.InputError):
        (streamq.verify if file == "zarr.json" else status)(tmp_path)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(CODECS)),
    st.lists(st.integers(1, 300), min_size=1, max_size=2),
    st.integers(1, 5),
    st.integers(1, 100_000),
    st.booleans(),
)
def test_the_pieces_that_a_plan_cuts_are_never_taken_for_damage(name, rows, blocks, most, stacked):
    codec = CODECS[name]
    shape = (*rows, blocks * codec.block)
    weight = SimpleNamespace(shape=shape, by_head=None, whole=None)
    tensor = SimpleNamespace(weights=[weight], halves=1, stacked=stacked)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_ELEMENTS", most)
        assert _is_grid((3,) * stacked + shape, pieces.piece_shape_of(tensor, codec), codec)
