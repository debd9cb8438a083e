"""Importance from the weights alone: its arithmetic, its files and what it leaves out."""

import gc
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from generate_checkpoint import generate
from hypothesis import given
from hypothesis import strategies as st
from support import quantized_sources
from support.estimates import ESTIMATE, estimated, estimated_names, recognized
from support.files import edit_json, edit_tensors, flip_bit

from streamq.containers.checksums import checksum
from streamq.containers.dtypes import narrow, widen
from streamq.containers.local_folder import LocalFolder
from streamq.containers.locations import folder_at
from streamq.errors import InputError
from streamq.families.arithmetic import layer, probing
from streamq.families.arithmetic import numerics as arithmetic
from streamq.importance import layer_files
from streamq.importance.imatrix_names import ImatrixNames


def all_rows(model, estimate):
    slots = [slot for _, slot in ImatrixNames(model).weights]
    return {(slot.name, slot.first): estimate.row(slot.name, slot.first)() for slot in slots}


def assert_usable(model):
    rows = all_rows(model, estimated(model, threads=2))
    assert all(np.isfinite(row).all() and row.min() > 0 for row in rows.values())
    return rows


@pytest.fixture
def work(tmp_path):
    (tmp_path / "out").mkdir()
    return LocalFolder(tmp_path / "out")


@pytest.fixture
def crossings(monkeypatch):
    """The layers that were computed."""
    crossed, cross = [], probing.cross

    def counted(layer, state):
        crossed.append(layer.weight("attention_q").layer)
        return cross(layer, state)

    monkeypatch.setattr(probing, "cross", counted)
    return crossed


@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 70), st.sampled_from(["BF16", "F32"]))
def test_products_of_any_shape(count, rows, columns, dtype):
    random = np.random.default_rng(0)
    stored = narrow(random.standard_normal(rows * columns, np.float32), dtype)
    vectors = random.standard_normal((count, columns), np.float32)
    expected = vectors.astype(np.float64) @ widen(stored, dtype).reshape(rows, columns).T
    assert np.allclose(arithmetic.times_stored(vectors, stored, dtype, rows), expected, atol=1e-4)


def test_functions_agree_with_numpy():
    values = np.linspace(-25, 25, 1001, dtype=np.float32)
    assert np.allclose(arithmetic.exp(values), np.exp(values), rtol=1e-5, atol=0)
    assert np.allclose(arithmetic.softplus(values), np.logaddexp(0, values), rtol=1e-5, atol=0)
    cosines, sines = arithmetic.rotations(range(64), 1e4, 8, 8)
    turns = np.exp(1j * np.arange(64)[:, None, None] * 1e4 ** (-np.arange(8) / 8))
    assert np.allclose(cosines + 1j * sines, turns, atol=1e-6)


@pytest.mark.quick
def test_threads_and_windows_change_no_bit(shared_model, monkeypatch):
    model = recognized(shared_model)
    expected = estimated(model).checksum
    monkeypatch.setattr(layer, "WINDOW", 1000)
    assert estimated(model, threads=3).checksum == expected


def test_another_cpu_gives_the_same_bits(shared_model, work):
    """The files hold the probes in F32, where a last bit shows."""
    estimated(recognized(shared_model), work)
    files = sorted(work.path(ESTIMATE).iterdir())
    expected = [file.read_bytes() for file in files]
    work.remove_tree(ESTIMATE)
    code = (
        "import sys; from support.estimates import *; "
        "from streamq.containers.locations import folder_at; "
        "estimated(recognized(sys.argv[1]), folder_at(sys.argv[2]))"
    )
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    env = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_BOUNDSCHECK": "1",
        "NPY_DISABLE_CPU_FEATURES": " ".join(found),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-c", code, shared_model, work.root], env=env, check=True)
    assert [file.read_bytes() for file in files] == expected


@pytest.mark.quick
def test_a_cancelled_run_resumes_by_layer(shared_model, work, crossings):
    model = recognized(shared_model)

    def cancel(stage, done, total):
        if done:
            assert done == total // 3
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        estimated(model, work, 2, cancel)
    resumed = estimated(model, work)
    assert crossings == [0, 1]
    assert resumed.checksum == estimated(model).checksum


@pytest.mark.parametrize("damage", ["empty", "torn", "header", "body", "another layer's"])
def test_a_damaged_file_is_computed_again(shared_model, work, crossings, damage):
    model, path = recognized(shared_model), work.path(f"{ESTIMATE}/0.bin")
    estimated(model, work)
    whole = path.read_bytes()
    if damage in ("header", "body"):
        flip_bit(path, 8 * (40 if damage == "header" else len(whole) // 4))
    else:
        other = path.with_name("1.bin").read_bytes()
        path.write_bytes({"empty": b"", "torn": whole[:-9]}.get(damage, other))
    estimated(model, work)
    assert crossings == [0, 1, 0]
    assert path.read_bytes() == whole


def test_a_row_that_changes_later_is_refused(shared_model, work):
    estimate, path = estimated(recognized(shared_model), work), work.path(f"{ESTIMATE}/1.bin")
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(InputError, match=r"1\.bin has changed"):
        estimate.row("blk.1.ffn_down_exps.weight", 3)()


def test_files_of_another_fine_tune_are_not_trusted(tmp_path, work):
    folder = generate(tmp_path / "model", "llama")
    before = estimated(recognized(folder), work).checksum

    def tune(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][5] *= 4

    edit_tensors(folder, tune)
    model = recognized(folder)
    assert estimated(model, work).checksum == estimated(model).checksum != before


def test_a_remote_folder_serves(shared_model, tmp_path, crossings):
    model, folder = recognized(shared_model), folder_at(f"memory://{tmp_path.name}")
    estimated(model, folder)
    rows = all_rows(model, estimated(model, folder))
    assert crossings == [0, 1]
    np.testing.assert_equal(rows, all_rows(model, estimated(model)))
    folder.remove_tree(ESTIMATE)


def test_with_no_output_it_has_no_file_that_a_kill_could_leave(shared_model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    estimate = estimated(recognized(shared_model))
    gc.collect()
    assert estimate.row("output.weight", 0)().shape == (128,)
    assert not list(tmp_path.iterdir())


def test_experts_that_no_probe_reaches_are_estimated_too(tmp_path):
    folder = generate(tmp_path / "model", experts=256, hidden=32, width=32)

    def add_outliers(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"][7] = 64
        for expert in range(256):
            tensors[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"][expert % 32] *= 64

    edit_tensors(folder, add_outliers)
    rows = assert_usable(recognized(folder))  # There are fewer probes than experts.
    for expert in range(256):
        assert rows["blk.1.ffn_up_exps.weight", expert].argmax() == 7
        assert rows["blk.0.ffn_down_exps.weight", expert].argmax() == expert % 32


def test_a_separate_embedding_guards_its_own_large_channels(tmp_path):
    folder = generate(tmp_path / "model", "llama")

    def add_outliers(tensors):
        tensors["model.embed_tokens.weight"][:, 3] *= 8
        tensors["model.norm.weight"][9] = 64

    edit_tensors(folder, add_outliers)
    estimate = estimated(recognized(folder))
    assert estimate.row("token_embd.weight", 0)().argmax() == 3
    assert estimate.row("output.weight", 0)().argmax() == 9


@pytest.mark.parametrize("packer", [quantized_sources.deepseek_v32, quantized_sources.deepseek_v4])
def test_a_quantized_source_is_read_as_its_values(tmp_path, packer):
    packed, plain = (generate(tmp_path / name, experts=4) for name in ("packed", "plain"))
    exact = quantized_sources.requantized(packed, packer)
    edit_tensors(plain, lambda own: own.update({n: exact[n].astype(own[n].dtype) for n in own}))
    assert estimated(recognized(packed)).checksum == estimated(recognized(plain)).checksum


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_bad_weights_do_not_poison_it(tmp_path, value):
    folder = generate(tmp_path / "model", experts=4)

    def spoil(tensors):
        for values in tensors.values():
            values.flat[5] = value

    edit_tensors(folder, spoil)
    assert_usable(recognized(folder))


def test_a_model_of_zeros_gets_even_importance(tmp_path):
    rows = assert_usable(recognized(generate(tmp_path / "model", experts=4, headers_only=True)))
    assert all(row.min() == row.max() for row in rows.values())


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "gemma"},  # The same names, but its norms scale by 1 + weight.
        {"model_type": "mistral", "intermediate_size": 7},
        {"hidden_act": "tanh"},
        {"rms_norm_eps": -1},
    ],
)
def test_what_it_cannot_compute_it_leaves_out(tmp_path, change):
    folder = generate(tmp_path / "model", "llama", headers_only=True)
    assert estimated_names(recognized(folder))
    edit_json(folder / "config.json", lambda config: config.update(change))
    assert not estimated_names(recognized(folder))


def test_planning_needs_no_kernel():
    code = "import sys, streamq.families.arithmetic.blocks; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_layer_file_that_nests_too_deep_counts_as_damaged():
    header = b'{"x":' + b"[" * 100_000
    rest = len(header).to_bytes(8, "little") + header
    assert layer_files.unpack(checksum(rest).encode() + rest, "origin") is None
