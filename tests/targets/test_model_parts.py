"""What each target makes of FP8, fused experts, towers, odd tensors and side files."""

import json
import os
import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.files import contents, edit_json, edit_tensors, load_tensors, manifest_of, raw_tensors
from support.gguf_sources import gguf
from support.plans import plan_of
from support.quantized_sources import deepseek_v3, requantized
from support.targets import (
    KEEPING_NAMES,
    convert,
    every_quantizing_target,
    every_target,
    options_for,
    plan_for,
    tiny_model,
    under_one_name,
)

import streamq
from streamq.engine.conversion import Conversion

CONFIG = "config.json"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("clean") / "model", layers=1)


@pytest.fixture
def source(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "source")


def weights_from(target, source, **options):
    output = source.with_name(f"{source.name}-out")
    convert(target, under_one_name(source), output, **options)
    return {name: data for name, data in contents(output).items() if name.startswith("model")}


def fates_in(output):
    records = manifest_of(output)["tensors"]
    assert all(record["reason"] for record in records)
    return {record["name"]: record["status"] for record in records}


@every_target
def test_ragged_fp8_blocks_with_their_scales_in_another_shard(target, tmp_path):
    source = tiny_model(tmp_path / "fp8", layers=1, width=192)
    twin = shutil.copytree(source, tmp_path / "twin")
    exact = requantized(source, deepseek_v3)
    assert exact["model.layers.0.mlp.experts.0.up_proj.weight"].shape == (192, 256)
    edit_tensors(twin, lambda t: t.update({n: exact[n].astype(t[n].dtype) for n in t}))
    options = {} if target == "bf16" else {"bits": 8 if target in ("gguf", "auto-round") else 4}
    assert weights_from(target, source, **options) == weights_from(target, twin, **options)


@every_quantizing_target
def test_fused_experts_are_quantized_as_separate_ones_are(target, source, tmp_path):
    def fuse(tensors):
        def stack(kind):
            return np.stack([tensors.pop(f"{block}.{e}.{kind}_proj.weight") for e in range(3)])

        block = "model.layers.0.mlp.experts"
        tensors[f"{block}.gate_up_proj"] = np.concatenate([stack("gate"), stack("up")], axis=1)
        tensors[f"{block}.down_proj"] = stack("down")

    edit_tensors(fused := shutil.copytree(source, tmp_path / "fused"), fuse)
    assert plan_for(target, fused, strict=True).quantized_share > 0.7
    first, second = weights_from(target, fused), weights_from(target, source)
    if target in KEEPING_NAMES:  # They keep the source's order too.
        first, second = (raw_tensors(tmp_path / f"{name}-out") for name in ("fused", "source"))
    assert first == second


@every_quantizing_target
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mystery"])
def test_a_large_tensor_is_not_left_alone_in_silence(model_type, target, source):
    name = "model.layers.0.mlp.experts.stack"
    edit_tensors(source, lambda t: t.update({name: np.ones((8, 256, 256), np.float32)}))
    edit_json(source / CONFIG, lambda config: config.update(model_type=model_type))
    cause = "no GGUF layout" if (model_type, target) == ("mystery", "gguf") else name
    with pytest.raises(streamq.InputError, match=cause):
        plan_for(target, source, strict=target in KEEPING_NAMES)
    if target in KEEPING_NAMES:
        warning, *others = plan_for(target, source).warnings
        assert ["is untested" in other for other in others] == [True] * (model_type == "mystery")
        assert f"{name}, are left alone: not a linear layer" in warning


@every_target
@pytest.mark.parametrize("is_nested", [False, True])
def test_towers_and_prediction_layers_go_with_their_config(is_nested, target, source, tmp_path):
    def wrap(config):
        config["num_nextn_predict_layers"] = 1
        if is_nested:
            config.update(text_config=dict(config), model_type="wrapper")
        config["vision_config"] = {"depth": 1}

    matrix = np.ones((256, 256), bfloat16)
    extras = {
        "model.layers.1.eh_proj.weight": matrix,
        "mtp.fc.weight": matrix,
        "vision_tower.blocks.0.attn.q_proj.weight": matrix,
        "vision_tower.input_max": np.array(2.5, np.float32),
        "vision_tower.unused.weight": matrix[:0],
    }
    edit_tensors(source, lambda tensors: tensors.update(extras))
    edit_json(source / CONFIG, wrap)
    result = convert(target, source, output := tmp_path / "out")
    fates, is_kept = fates_in(output), target in KEEPING_NAMES
    assert fates.keys() == load_tensors(source).keys()
    assert {n for n in fates if fates[n] == "dropped"} == (set() if is_kept else extras.keys())
    assert any("Dropped" in warning for warning in result.warnings) != is_kept
    if target == "gguf":
        keys = gguf.GGUFReader(output / "model.gguf").fields
        assert keys["qwen3moe.block_count"].contents() == 1
        assert not [key for key in keys if "vision" in key or "nextn" in key]
    else:
        config = json.loads((output / CONFIG).read_text())
        assert ("vision_config" in config) == config["num_nextn_predict_layers"] == is_kept


@pytest.mark.parametrize("target", ["mlx", "jang", *KEEPING_NAMES])
def test_a_scalar_and_an_empty_tensor_are_copied(target, source, any_output):
    """GGUF has only known families, where such tensors lie in the towers that it drops."""
    extras = {
        "model.layers.0.gain": np.array(2.5, np.float32),
        "model.layers.0.idle_proj.weight": np.zeros((0, 256), np.float32),
        "model.layers.0.hollow_proj.weight": np.zeros((256, 0), np.float32),
    }
    edit_tensors(source, lambda tensors: tensors.update(extras))
    edit_json(source / CONFIG, lambda config: config.update(model_type="mystery"))
    convert(target, source, any_output)
    assert streamq.verify(any_output, source=source).ok
    arrays = streamq.open(any_output)
    for name, values in extras.items():
        np.testing.assert_array_equal(arrays[name].compute(), values, strict=True)


def last_piece_of_up(target, source):
    """Its bytes, after a check that they end where the tensor's parts do."""
    work = Conversion(plan_of(source, strict=True, **options_for(target)))
    [index] = [n for n, tensor in enumerate(work.layout.tensors) if "up" in tensor.name]
    tensor, numbers = work.layout.tensors[index], work.layout.numbers(index)
    spans, (reads, maker) = tensor.spans(len(numbers) - 1), work.recipe_for(numbers[-1])
    assert [s.offset + s.size for s in spans] == [p.offset + p.size for p in tensor.parts]
    parts = [np.empty(span.size, np.uint8) for span in spans]
    maker.make(work.source, list(map(work.source.read, reads)), parts)
    return tensor, [part.tobytes() for part in parts]


@every_target
def test_the_end_of_a_tensor_of_more_than_2_to_the_32_elements(target, tmp_path):
    ending = np.random.default_rng(0).standard_normal((128, 256)).astype(bfloat16).tobytes()
    found = []
    for rows in (128, 2**24 + 128):
        sizes = {"layers": 1, "width": rows, "headers_only": True}
        source = tiny_model(tmp_path / str(rows), "llama", shard_size=2**40, **sizes)
        with (source / "model.safetensors").open("r+b") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            end = header["model.layers.0.mlp.up_proj.weight"]["data_offsets"][1]
            file.seek(end - len(ending), os.SEEK_CUR)
            file.write(ending)
        found.append(last_piece_of_up(target, source))
        shutil.rmtree(source)
    (_, expected), (tensor, parts) = found
    assert np.prod(tensor.shape) > 2**32
    assert all(part.endswith(own) and any(own) for part, own in zip(parts, expected, strict=True))


TEMPLATE = "{{ messages }}\r\né\n"
WANTED = (
    *("LICENSE", "code.py", "chat_template.jinja", "additional_chat_templates/tools.jinja"),
    *("generation_config.json", "preprocessor_config.json", "processor_config.json"),
)
OUTDATED = (
    *("README.md", "pytorch_model.bin", "pytorch_model.bin.index.json", "SHA256SUMS.txt"),
    *("hf_quant_config.json", "jang_cfg.json", "m.gguf.streamq-manifest.json"),
)


@every_target
def test_side_files_from_a_read_only_snapshot_of_links(target, source, any_output, tmp_path):
    (source / "additional_chat_templates").mkdir()
    for name in WANTED + OUTDATED:
        text = '{"a": 1}\r\n' if name.endswith(".json") else "raise SystemExit\r\n"
        (source / name).write_bytes((TEMPLATE if name.endswith(".jinja") else text).encode())
    snapshot = shutil.copytree(source, tmp_path / "snap shot [é] #1?", copy_function=os.symlink)
    snapshot.chmod(0o555)
    before, output = contents(source), tmp_path / "öut [4 bit] *%20 日本" / any_output.name
    ignored = plan_for(target, snapshot).ignored_files
    convert(target, snapshot, output)
    assert streamq.verify(output, source=snapshot).ok
    assert not any(path.is_symlink() for path in output.rglob("*"))
    assert contents(source) == before
    if output.suffix == ".zarr":
        streamq.export(output, output := output.with_suffix(""))
    else:
        convert(target, snapshot, output, restart=True)
    files = contents(output)
    assert not files.keys() & set(OUTDATED)
    assert set(ignored) >= set(OUTDATED)
    if target == "gguf":
        keys = gguf.GGUFReader(output / "model.gguf").fields
        # With its line ends as transformers reads them.
        assert keys["tokenizer.chat_template"].contents() == TEMPLATE.replace("\r", "")
        assert {"LICENSE", "code.py"} < set(ignored)
    else:
        assert {name: files[name] for name in WANTED} == {name: before[name] for name in WANTED}


def test_nvfp4_rows_that_older_mlx_misreads_are_noted(clean, tmp_path):
    ragged = tiny_model(tmp_path / "ragged", "llama", layers=1, width=48)
    for source, count in ((clean, 0), (ragged, 1)):
        notes = plan_for("mlx", source, rule="down_proj=nvfp4").notes
        assert (
            sum("down_proj.weight, have rows that 32 does not" in note for note in notes) == count
        )
