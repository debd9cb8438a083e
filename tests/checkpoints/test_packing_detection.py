"""Headers and configs that must not be taken for what they resemble."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamq
from streamq.checkpoints.packings.detection import unpack_tensors
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError

pytestmark = pytest.mark.quick

FP8 = {"quant_method": "fp8", "expert_dtype": "fp4"}
NVFP4 = {"mode": "nvfp4", "bits": 4, "group_size": 16}
AFFINE = {"bits": 3, "group_size": 32}


def found_in(block, **headers):
    tensors = [StoredTensor(f"w.{name}", *header, "file", 0) for name, header in headers.items()]
    return unpack_tensors({tensor.name: tensor for tensor in tensors}, block, "model")[0]


@pytest.mark.parametrize(
    ("block", "headers"),
    [
        (
            {"quant_method": "mxfp4"},
            {"up_blocks": ("U8", (2, 4, 2, 16)), "up_scales": ("F8_E4M3", (2, 4, 2))},
        ),
        (NVFP4, {"weight": ("U32", (4, 8)), "scales": ("F8_E8M0", (4, 4))}),
        (FP8, {"weight": ("I8", ()), "scale": ("F8_E8M0", ())}),
        (AFFINE, {"weight": ("U32", ()), "scales": ("BF16", ()), "biases": ("BF16", ())}),
        (AFFINE, {"weight": ("U32", (4, 6))}),
        (FP8, {"weight": ("U8", (4, 16))}),
    ],
    ids=["E4M3 for E8M0", "E8M0 for E4M3", "FP4 scalar", "MLX scalar", "MLX alone", "FP4 alone"],
)
def test_codes_without_their_own_kind_of_scales_are_refused(block, headers):
    with pytest.raises(InputError, match=r"cannot read: .*w\."):
        found_in(block, **headers)


@pytest.mark.parametrize(
    ("override", "words", "codec"),
    [
        ({"bits": 8}, 16, "affine-8-g64"),
        ({"group_size": 64}, 8, "affine-4-g64"),
        ({"bits": 6, "group_size": None}, 12, "affine-6-g64"),
    ],
)
def test_an_override_takes_what_it_omits_from_mlx_not_from_the_block(override, words, codec):
    grid = ("BF16", (4, 1))
    found = found_in(AFFINE | {"w": override}, weight=("U32", (4, words)), scales=grid, biases=grid)
    assert (found["w.weight"].shape, found["w.weight"].packing.codec) == ((4, 64), codec)


def test_a_block_larger_than_any_matrix_is_the_whole_matrix():
    block = FP8 | {"weight_block_size": [2**70, 2**70]}
    tensor = found_in(block, weight=("F8_E4M3", (2, 64)), scale=("F8_E8M0", (1, 1)))["w.weight"]
    data = [np.zeros(128, np.uint8), np.array([120], np.uint8)]
    assert tensor.packing.repack(tensor, range(2), data)[1].tolist() == [120] * 4


def test_block_scales_as_many_as_the_rows_are_no_row_scales():
    groups = {
        "blocks": {"weights": {"type": "float", "block_structure": [128, 128]}},
        "rows": {"weights": {"type": "float"}},
    }
    block = {"quant_method": "compressed-tensors", "config_groups": groups}
    for scales, rows in (((1, 128), 128), ((128, 1), 1)):
        found = found_in(block, weight=("F8_E4M3", (128, 16384)), weight_scale=("F32", scales))
        assert found["w.weight"].packing.rows == rows


def test_rows_padded_to_whole_words_are_refused(tmp_path):
    weights = {"type": "int", "num_bits": 4, "strategy": "channel"}
    block = {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": weights}}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": block}))

    def opened(columns):
        tensors = {
            "w.weight_packed": np.zeros((32, 13), np.int32),
            "w.weight_scale": np.ones((32, 1), np.float32),
            "w.weight_shape": np.array([32, columns]),
        }
        save_file(tensors, tmp_path / "model.safetensors")
        return streamq.open(tmp_path)

    assert opened(104)["w.weight"].shape == (32, 104)
    with pytest.raises(InputError, match="padded to 104"):
        opened(100)
