"""Vision towers: each runtime's embeddings of an image, against transformers'."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from catalogue import runtimes
from catalogue.stand_ins import published, write_stand_in
from oracles import relative_error, torch, transformers
from support import current_llama_cpp
from support.files import edit_json
from test_llama_converter import convert, is_same

import streamq

gguf, mx = pytest.importorskip("gguf"), pytest.importorskip("mlx.core")

IMAGE_TOKEN = 7
# The side of a patch, and how many patches along a side make one token.
MODELS = {
    "Devstral-Small-2": (16, 2),
    "Kimi-K2.5": (14, 2),
    "Qwen3-VL-8B": (16, 2),
    "Qwen3-VL-30B-A3B": (16, 2),
    "Qwen3.5-27B": (16, 2),
    "Qwen3.5-35B-A3B": (16, 2),
    "gemma-3-4b": (14, 2),
    "gemma-4-26B-A4B": (16, 3),
}

pytestmark = pytest.mark.skipif(not published(), reason="STREAMQ_TEST_PUBLISHED names no folder")
in_ci = pytest.mark.slow_except("Qwen3.5-35B-A3B", "Devstral-Small-2")


def inputs_for(name, image):
    """What transformers takes, and what mlx-vlm does."""
    (patch, merged), side = MODELS[name], len(image)
    along = side // patch
    planes = (image if "gemma-4" in name else 2 * image - 1).transpose(2, 0, 1)[None]
    patches = planes.reshape(3, along, patch, along, patch).transpose(1, 3, 0, 2, 4)
    grid = np.array([[1, along, along]])
    if "Qwen" in name:
        cells = patches.reshape(
            along // merged, merged, along // merged, merged, 3, 1, patch, patch
        )
        flat = cells.swapaxes(1, 2).repeat(2, 5).reshape(along**2, -1)
        return [{"pixel_values": flat, "image_grid_thw": grid}] * 2
    if "Kimi" in name:
        given = {"pixel_values": patches.reshape(-1, 3, patch, patch)}
        return given | {"image_grid_thw": grid}, given | {"image_grid_hws": grid[:, 1:]}
    if "gemma-4" in name:
        places = np.indices((along, along)).reshape(2, -1).T[None, :, ::-1].copy()
        flat = patches.transpose(0, 1, 3, 4, 2).reshape(1, along**2, -1)
        return [{"pixel_values": flat, "image_position_ids": places}] * 2
    sizes = {"image_sizes": np.array([[side, side]])} if "Devstral" in name else {}
    return [{"pixel_values": planes, **sizes}] * 2


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory):
    name = request.param
    source = write_stand_in(tmp_path_factory.mktemp("tower") / "source", name, plain=True)
    along = 16 if "gemma-3" in name else 4  # Tokens along a side.
    side = along * MODELS[name][0] * MODELS[name][1]
    keys = ("image_token_id", "image_token_index", "media_placeholder_token_id")
    edit_json(
        source / "config.json", lambda config: config.update(dict.fromkeys(keys, IMAGE_TOKEN))
    )
    pixels = np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8)
    theirs, for_mlx = inputs_for(name, pixels.astype(np.float32) / 255)
    [kind] = json.loads((source / "config.json").read_text())["architectures"]
    loader = getattr(transformers, kind.replace("KimiK25", "Kimi_K25"))
    with torch.no_grad():
        model = loader.from_pretrained(source, dtype=torch.float32).model
        found = model.get_image_features(**{k: torch.tensor(v) for k, v in theirs.items()})
    expected = torch.cat(list(found.pooler_output)).reshape(along**2, -1).numpy()
    return SimpleNamespace(**locals())


@in_ci
def test_in_mlx_vlm_and_still_in_mlx_lm(case, tmp_path):
    from mlx_vlm.utils import load_model

    result = streamq.quantize(case.source, both := tmp_path / "both", bits=8)
    assert not any(
        "text model" in warning or "vision tower" in warning for warning in result.warnings
    )
    streamq.quantize(case.source, text := tmp_path / "text", bits=8, text_only=True)
    tokens = runtimes.tokens_of(case.source)[:, :40].clip(IMAGE_TOKEN + 1)
    logits = runtimes.mlx_lm_logits(text, tokens)
    assert relative_error(runtimes.mlx_lm_logits(both, tokens), logits) < 1e-5

    model = load_model(both)
    model.set_dtype(mx.float32)
    ids = mx.array([[3, *[IMAGE_TOKEN] * case.along**2, 4]])
    given = {key: mx.array(value) for key, value in case.for_mlx.items()}
    found = np.array(model.get_input_embeddings(ids, mask=mx.ones_like(ids), **given).inputs_embeds)
    if "gemma-3" in case.name:  # Its language model scales them back up.
        found *= found.shape[-1] ** 0.5
    assert relative_error(found[0, 1:-1], case.expected) < 2e-3
    assert relative_error(np.array(model(mx.array(tokens), None, mask=None).logits), logits) < 2e-3


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    tree, program = current_llama_cpp.FOLDER, tmp_path_factory.mktemp("build") / "embed"
    headers = [f"-I{tree / 'src' / folder}" for folder in ("include", "ggml/include", "tools/mtmd")]
    libraries = [f"-L{tree}/build/bin", f"-Wl,-rpath,{tree}/build/bin", "-lmtmd", "-lllama"]
    code = Path(__file__).with_name("image_embeddings.cpp")
    subprocess.run(["c++", "-std=c++17", code, *headers, *libraries, "-o", program], check=True)
    return program


@current_llama_cpp.needs_current_llama_cpp
def test_in_llama_cpp(case, embedder, tmp_path):
    streamq.quantize(case.source, tmp_path / "m.gguf", recipe="Q8_0", rule="role:tower=F32")
    case.pixels.tofile(tmp_path / "pixels")
    command = [embedder, "m.gguf", "mmproj-m.gguf", "pixels", case.side, case.along**2, "found"]
    done = subprocess.run(list(map(str, command)), cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:]
    found, width = np.fromfile(tmp_path / "found", np.float32), case.expected.shape[1]
    if "Devstral" in case.name:  # A token of its own follows each row but the last.
        found = np.delete(found.reshape(-1, width), np.s_[case.along :: case.along + 1], 0)
    assert relative_error(found.reshape(len(case.expected), -1)[:, :width], case.expected) < 5e-3


@current_llama_cpp.needs_current_llama_cpp
def test_the_file_is_the_converter_s(case, tmp_path):
    streamq.quantize(case.source, tmp_path / "m.gguf", method="rtn")
    convert(case.source, tmp_path / "mmproj-theirs.gguf")
    readers = [gguf.GGUFReader(tmp_path / f"mmproj-{name}.gguf") for name in ("m", "theirs")]
    ours, theirs = ({tensor.name: tensor for tensor in reader.tensors} for reader in readers)
    # The converter loses this one where the language model has its own prefix.
    assert bool(ours.pop("v.token_embd.img_break", None)) == ("Devstral" in case.name)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not is_same(ours[name], theirs[name])] == []
    found, expected = (
        {
            key: own.contents()
            for key, own in reader.fields.items()
            if "vision" in key or "clip" in key or key.startswith("general.")
            if key != "general.file_type"  # The converter was asked for F32.
        }
        for reader in readers
    )
    assert found == expected
