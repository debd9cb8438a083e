"""Whole jobs with codecs that span rows, or that measure a global scale first."""

import numpy as np
import pytest
import zarr
from generate_checkpoint import generate
from safetensors.numpy import save_file
from support.compressed import bound
from support.files import contents, edit_tensors, flip_bit, load_tensors, raw_tensors
from support.interrupting import interrupt
from support.numbers import encode

import streamq
from streamq.containers.dtypes import numpy_dtype
from streamq.engine import peaks, tasks

MANIFEST = "streamq-manifest.json"
NAMES = ["ct-int4-g128", "ct-int4-g32-asym", "ct-fp8-channel", "ct-fp8-block", "ct-nvfp4"]
# Ragged blocks of rows, fewer rows than a block, a stack of matrices, and rows longer than a piece.
SHAPES = {"a_proj": (301, 256), "b_proj": (3, 128), "c_proj": (3, 133, 128), "d_proj": (9, 3200)}

pytestmark = pytest.mark.usefixtures("small_pieces")


def options(name):
    return {"to": "safetensors", "rule": [f"*_proj={name}"]}


@pytest.fixture
def source(tmp_path):
    random = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": (0.02 * random.standard_normal(shape)).astype(numpy_dtype("BF16"))
        for name, shape in SHAPES.items()
    }
    (tmp_path / "source").mkdir()
    save_file(tensors, tmp_path / "source/model.safetensors")
    return tmp_path / "source"


def stored_bytes(output, name):
    if output.suffix != ".zarr":
        return bytes(raw_tensors(output)[name]["data"])
    return zarr.open_group(output, mode="r")[name][...].tobytes()


@pytest.mark.parametrize("name", [*NAMES, "ar-mxfp8-a8"])
def test_pieces_add_up_to_whole_matrices(name, source, any_output):
    streamq.quantize(source, any_output, **options(name))
    assert streamq.verify(any_output, source=source).ok
    arrays = streamq.open(any_output)
    for tensor, values in load_tensors(source).items():
        codec, _ = bound(name, values, "BF16")
        matrices = [encode(codec, m, "BF16")[0] for m in values.reshape(-1, *values.shape[-2:])]
        for place, part in enumerate(codec.parts("BF16", values.shape)):
            found = stored_bytes(any_output, f"{tensor}.{part.suffix}".rstrip("."))
            assert found == b"".join(parts[place] for parts in matrices)
        decoded = np.concatenate([codec.decode(parts, "BF16") for parts in matrices])
        np.testing.assert_array_equal(arrays[tensor].compute().ravel(), decoded)


@pytest.mark.parametrize("name", ["ct-int4-g32-asym", "ct-fp8-block", "ct-nvfp4"])
def test_a_repair_restores_pieces_and_the_manifest(name, source, any_output):
    streamq.quantize(source, any_output, **options(name))
    good = contents(any_output)
    file = next(f for f in good if f == "model.safetensors" or ".scale/c" in f)
    for harm in (
        lambda: flip_bit(any_output / file, 8 * len(good[file]) - 3),
        (any_output / file).unlink,
        (any_output / MANIFEST).unlink,
    ):
        harm()
        assert not streamq.verify(any_output).ok
        assert streamq.verify(any_output, source=source, repair=True).ok
        assert contents(any_output) == good


def interrupt_measuring(source, output, **options):
    def stop(stage, done, total):
        if stage == "measuring" and done >= total / 2:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "MOST_PIECES_IN_TASK", 4)
        streamq.quantize(source, output, progress=stop, workers=1, **options)


@pytest.mark.parametrize("stop", [interrupt_measuring, interrupt])
def test_a_resumed_job_measures_only_the_rest(stop, source, any_output, tmp_path, monkeypatch):
    measured, measure = [], peaks.largest_magnitude
    stop(source, any_output, **options("ct-nvfp4"))
    monkeypatch.setattr(peaks, "largest_magnitude", lambda *a: measured.append(1) or measure(*a))
    streamq.quantize(source, any_output, **options("ct-nvfp4"))
    again, fresh = len(measured), tmp_path / "fresh" / any_output.name
    streamq.quantize(source, fresh, **options("ct-nvfp4"))
    assert again == 0 if stop is interrupt else 0 < again < len(measured) - again
    assert contents(any_output) == contents(fresh)
    assert streamq.quantize(source, any_output, **options("ct-nvfp4")).already_finished


@pytest.mark.parametrize(
    ("stop", "tensor"),
    [(interrupt_measuring, "a_proj"), (interrupt, "d_proj"), (streamq.quantize, "d_proj")],
    ids=["while measuring", "measured and not yet encoded", "finished"],
)
def test_a_source_that_changed_since_it_was_measured_is_refused(stop, tensor, source, any_output):
    stop(source, any_output, **options("ct-nvfp4"))
    edit_tensors(source, lambda tensors: tensors[f"{tensor}.weight"].put(0, 0.5))
    for _ in range(2):
        with pytest.raises(streamq.InputError, match=f"{tensor}.weight holds other values"):
            streamq.quantize(source, any_output, **options("ct-nvfp4"))
    streamq.quantize(source, any_output, restart=True, **options("ct-nvfp4"))
    assert streamq.verify(any_output, source=source).ok


def test_measuring_names_a_nan_and_goes_on_once_it_is_mended(source, tmp_path):
    edit_tensors(source, lambda tensors: tensors["c_proj.weight"].put(-2, np.nan))
    with pytest.raises(streamq.InputError, match=r"c_proj.weight holds nan at .2, 132, 126."):
        streamq.quantize(source, tmp_path / "out", **options("ct-nvfp4"))
    edit_tensors(source, lambda tensors: tensors["c_proj.weight"].put(-2, 1))
    streamq.quantize(source, tmp_path / "out", **options("ct-nvfp4"))
    assert streamq.verify(tmp_path / "out", source=source).ok


def test_an_exported_store_is_the_direct_output(source, tmp_path):
    for output in ("out", "out.zarr"):
        streamq.quantize(source, tmp_path / output, **options("ct-nvfp4"))
    streamq.export(tmp_path / "out.zarr", tmp_path / "exported")
    assert contents(tmp_path / "exported") == contents(tmp_path / "out")


@pytest.mark.parametrize(("own", "name"), [("mxfp4", "ar-mxfp4-a4"), ("mxfp8", "ct-mxfp8")])
def test_an_mx_source_keeps_its_codes(own, name, tmp_path):
    model, packed = generate(tmp_path / "model", "llama", layers=1), tmp_path / "packed"
    streamq.quantize(model, packed, rule=[f"*_proj={own}"])
    (packed / MANIFEST).unlink()
    streamq.quantize(packed, tmp_path / "out", **options(name))
    assert streamq.verify(tmp_path / "out", source=packed).ok
    layer = "model.layers.0.mlp.up_proj"
    found = stored_bytes(tmp_path / "out", f"{layer}.weight.scale")
    assert found == stored_bytes(packed, f"{layer}.scales")
