import json

import ml_dtypes
import numpy as np
import pytest
from generate_checkpoint import generate
from hypothesis import given
from hypothesis import strategies as st
from support import quantized_sources as sources
from support.files import (
    contents,
    edit_json,
    edit_tensors,
    flip_bit,
    looks_finished,
    manifest_of,
    raw_tensors,
)
from support.interrupting import interrupt
from support.quantized_sources import requantized

import streamq
from streamq.checkpoints.cuts import cut_of
from streamq.containers.safetensors_file import StoredTensor
from streamq.planning import pieces

DOWN = "model.layers.0.mlp.experts.2.down_proj.weight"
REPACKED_AS = {
    sources.deepseek_v3: set(),
    sources.deepseek_v32: {"mxfp8"},
    sources.deepseek_v4: {"mxfp4", "mxfp8"},
    sources.fp8_channels: set(),
    sources.kimi_int4: {"affine-4-g32"},
}
every_packing = pytest.mark.parametrize("packer", REPACKED_AS, ids=lambda packer: packer.__name__)


def ragged_model(folder, fused=False):
    """128 divides none of its expert's sides."""
    return generate(
        folder,
        layers=1,
        experts=3,
        hidden=320,
        width=192,
        fused=fused,
        head_dim=64,
        num_attention_heads=4,
    )


def as_bf16(values):
    return values.astype(ml_dtypes.bfloat16)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("packer", "fused"),
    [
        *((packer, False) for packer in REPACKED_AS),
        (sources.deepseek_v3, True),
        (sources.deepseek_v4, True),
    ],
)
def test_a_source_converts_as_its_decoded_twin_does(packer, fused, small_pieces, tmp_path):
    source, twin = (ragged_model(tmp_path / name, fused) for name in ("source", "twin"))
    exact = requantized(source, packer)
    edit_tensors(twin, lambda tensors: tensors.update({k: as_bf16(v) for k, v in exact.items()}))
    for bits in (16, 3):
        for folder in (source, twin):
            streamq.quantize(folder, tmp_path / f"{folder.name}-{bits}", bits=bits)
        assert raw_tensors(tmp_path / f"source-{bits}") == raw_tensors(tmp_path / f"twin-{bits}")
    assert "quantization_config" not in json.loads((tmp_path / "source-16/config.json").read_text())
    assert streamq.verify(tmp_path / "source-3", source=source).ok
    arrays = streamq.open(source)
    assert arrays.keys() == exact.keys()
    for name in filter(lambda name: "down_proj" in name, exact):
        np.testing.assert_array_equal(arrays[name], as_bf16(exact[name]).astype(np.float32))


@every_packing
def test_codes_are_repacked_without_loss_by_default(packer, small_pieces, any_output, tmp_path):
    source = ragged_model(tmp_path / "source")
    exact = requantized(source, packer)
    streamq.quantize(source, any_output)
    manifest, arrays = manifest_of(any_output), streamq.open(any_output)
    assert {record["name"] for record in manifest["tensors"]} == raw_tensors(source).keys()
    repacked = [record for record in manifest["tensors"] if "repack" in record["reason"]]
    assert {record["codec"] for record in repacked} == REPACKED_AS[packer]
    [head] = (record for record in manifest["tensors"] if record["name"] == "lm_head.weight")
    assert head["codec"] == ("copy" if repacked else "affine-4-g64")
    if repacked:
        name = "model.layers.0.self_attn.o_proj.weight"
        np.testing.assert_array_equal(arrays[name], exact[name])
        stack = arrays["model.layers.0.mlp.switch_mlp.down_proj.weight"]
        np.testing.assert_array_equal(stack[2], exact[DOWN])
    good = contents(any_output)
    damaged = any_output / max(
        good, key=lambda file: (file.endswith(("tensors", ".0")), "down" in file)
    )
    flip_bit(damaged, 8 * damaged.stat().st_size // 2)
    assert streamq.verify(any_output, source=source, repair=True).repaired
    assert contents(any_output) == good


def test_a_change_to_the_scales_alone_is_refused_on_resuming(tmp_path):
    source = ragged_model(tmp_path / "source")
    requantized(source, sources.deepseek_v3)
    interrupt(source, tmp_path / "out", share=0.3)
    scales = source / "model-00002-of-00002.safetensors"
    data = bytearray(scales.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    data[start::4] = bytes(byte ^ 1 for byte in data[start::4])
    scales.write_bytes(data)
    with pytest.raises(streamq.InputError, match="holds other values"):
        streamq.quantize(source, tmp_path / "out")


@pytest.mark.parametrize("bits", [None, 4, 16])
@pytest.mark.parametrize(("part", "byte", "position"), [(0, 0x7F, "70, 5"), (1, 0xFF, "0, 0")])
def test_a_nan_code_or_scale_stops_the_job(part, byte, position, bits, tmp_path):
    def spoilt(random, name, shape):
        stored, values = sources.deepseek_v4(random, name, shape)
        if name.endswith("q_proj.weight"):
            [*stored.values()][part].view(np.uint8)[(0, 0) if part else (70, 5)] = byte
        return stored, values

    source = ragged_model(tmp_path / "source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sources.BLOCKS, spoilt, sources.BLOCKS[sources.deepseek_v4])
        requantized(source, spoilt)
    with pytest.raises(streamq.InputError, match=rf"q_proj\.weight holds -?nan at \[{position}\]"):
        streamq.quantize(source, tmp_path / "out", bits=bits)
    assert not looks_finished(tmp_path / "out")


@pytest.mark.parametrize("to", ["mlx", "safetensors"])
@pytest.mark.parametrize(
    ("packer", "block", "cause"),
    [
        (sources.deepseek_v3, None, "no quantization block"),
        (sources.kimi_int4, None, "no quantization block"),
        (sources.deepseek_v3, {"weight_block_size": [64, 64]}, "need scales of"),
        (sources.deepseek_v3, {"weight_block_size": "128"}, "block size"),
        (sources.deepseek_v3, {"quant_method": "awq"}, "quant_method is awq"),
        (sources.deepseek_v4, {"expert_dtype": "int8"}, "expert_dtype"),
        (sources.kimi_int4, {"transform_config": {"a": 1}}, "transform_config"),
        (
            sources.kimi_int4,
            {"config_groups": {"g": {"weights": sources.INT4_SCHEME | {"symmetric": False}}}},
            "not symmetric",
        ),
        (
            sources.kimi_int4,
            {"config_groups": {"g": {"weights": sources.INT4_SCHEME | {"group_size": 64}}}},
            "do not make",
        ),
    ],
)
def test_a_config_that_does_not_explain_the_tensors(packer, block, cause, to, tmp_path):
    source = ragged_model(tmp_path / "source")
    requantized(source, packer)
    changed = block and sources.BLOCKS[packer] | block
    edit_json(source / "config.json", lambda config: config.update(quantization_config=changed))
    with pytest.raises(streamq.InputError, match=cause):
        streamq.quantize(source, tmp_path / "out", to=to)
    assert not looks_finished(tmp_path / "out")


@given(
    st.permutations(range(3)), st.tuples(*[st.integers(1, 3)] * 3), st.integers(1, 40), st.randoms()
)
def test_a_cut_reads_what_numpy_indexes(axes, steps, limit, random):
    whole = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7)
    view = whole[tuple(slice(random.randrange(3), None, step) for step in steps)].transpose(axes)
    stored, strides = (
        StoredTensor("t", "F32", whole.shape, "f", 0),
        tuple(s // 4 for s in view.strides),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_ELEMENTS", limit)
        grid = pieces.PieceGrid(view.shape, pieces.choose_piece_shape(view.shape, 1))
    for run in map(grid.elements, range(grid.count)):
        cut = cut_of(stored, int(view.flat[0]), view.shape, strides, 0.5, run)
        [span] = cut.spans()
        data = whole.ravel().view(np.uint8)[span.offset : span.offset + span.size]
        np.testing.assert_array_equal(cut.values([data]).view(np.float32), view.ravel()[run] + 0.5)
        assert whole[tuple(cut.position(len(run) - 1))] == view.ravel()[run[-1]]
