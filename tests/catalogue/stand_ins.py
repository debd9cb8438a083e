"""Writes stand-ins for published checkpoints: the maker's config, tensor names and files.

python -m catalogue.stand_ins OUT [NAME ...] [--full] [--plain]

The configs are read from `configs*/NAME.json` in the folder that STREAMQ_TEST_PUBLISHED names.
"""

import argparse
import json
import os
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

from catalogue.makers import LAYOUTS, USUAL_SHARDS
from catalogue.modules import Module
from catalogue.shrinking import shrunk
from catalogue.storage import form_of
from streamq.containers.dtypes import byte_size, numpy_dtype
from streamq.containers.safetensors_file import lay_out

_FULL_SHARD = 5 * 10**9
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}


def published():
    """From each model's name to its config. Empty without the folder."""
    folder = os.environ.get("STREAMQ_TEST_PUBLISHED")
    files = Path(folder).glob("configs*/*.json") if folder else []
    files = sorted(files, key=lambda file: file.stem)
    return {file.stem: _rewrapped(json.loads(file.read_text())) for file in files}


def _rewrapped(config):
    """Our copy of MiniMax-M3's config is the text model's alone, which no runtime loads."""
    if config["model_type"] != "minimax_m3":
        return config
    text = {key: value for key, value in config.items() if key != "model_type"}
    return {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "text_config": text | {"architectures": ["MiniMaxM3SparseForCausalLM"]},
        "torch_dtype": config["torch_dtype"],
    }


def write_stand_in(folder, name, config=None, full=False, plain=False):
    """Tiny with random values, or with `full` at its real size, with holes for values.

    With `plain` it has the same values unquantized, in files with the usual names.
    """
    config = config or published()[name]
    layout = LAYOUTS[config["model_type"]]
    config = json.loads(json.dumps(config)) if full else shrunk(config, layout)
    levels = config, config.get("text_config", config)
    quantization = levels[0].get("quantization_config") or levels[1].get("quantization_config", {})
    layout.tokenizer(folder)
    if layout.tower:
        _write_processor(folder, config)
    if name.endswith("NVFP4") and not quantization:  # ModelOpt can leave config.json as it was.
        quantization = _MODELOPT
        if not plain:
            _write_json(folder / "hf_quant_config.json", {"quantization": quantization})
    weights = _weights(config, layout, bool(quantization))
    forms = {
        name: form_of(weight.linear, quantization, config["model_type"])
        for name, weight in weights.items()
        if weight.linear
    }
    headers, values = {}, {}
    for name, weight in weights.items():
        form = forms.get(name)
        parts = _parts(name, weight, None if plain else form)
        headers |= parts
        if not full:
            values |= zip(parts, _draw(name, weight, form, plain), strict=True)
    _write_shards(folder, headers, values, USUAL_SHARDS if plain else layout.shards)
    if plain:
        for level in levels:
            level.pop("quantization_config", None)
    _write_json(folder / "config.json", config)
    return folder


def _write_processor(folder, config):
    mean, deviation = (0, 1) if config["model_type"].startswith("gemma4") else (0.5, 0.5)
    settings = {"image_mean": [mean] * 3, "image_std": [deviation] * 3}
    _write_json(folder / "preprocessor_config.json", settings)
    if config["model_type"] == "mistral3":
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(["[IMG_BREAK]", "[IMG_END]"])
        tokenizer.save(str(folder / "tokenizer.json"))


def _weights(config, layout, is_quantized):
    root = Module({})
    given = (
        {"model_type": config["model_type"]} | layout.defaults | config.get("text_config", config)
    )
    text = SimpleNamespace(**given, root=root, is_quantized=is_quantized)
    layout.decoder(text, Module(root.weights, layout.prefix))
    if not (given | config).get("tie_word_embeddings"):
        root.matrix(layout.head, text.vocab_size, text.hidden_size)
    if layout.tower:
        vision = SimpleNamespace(**layout.tower_defaults | config.get("vision_config", {}))
        layout.tower(vision, root, text.hidden_size)
    return root.weights


def _parts(name, weight, form):
    if form:
        return form.parts(weight.linear, weight.shape)
    shape = weight.shape
    return {name: (weight.dtype, (*shape[:-2], *shape[:-3:-1]) if weight.transposed else shape)}


def _draw(name, weight, form, plain):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    if weight.dtype == "I64":  # For each token, some different experts.
        order = random.random((weight.shape[0], weight.spread)).argsort()
        return [order[:, : weight.shape[1]]]
    if form:
        stored, values = form.draw(random, weight.shape, weight.spread)
        if not plain:
            return stored
    else:
        values = weight.centre + weight.spread * random.standard_normal(weight.shape, np.float32)
    return [values.swapaxes(-1, -2) if weight.transposed else values]


def _write_shards(folder, headers, values, pattern):
    """A shard ends where it is full, which can part a weight from its scales."""
    sizes = {name: byte_size(*header) for name, header in headers.items()}
    limit, shards, filled = min(_FULL_SHARD, sum(sizes.values()) // 3), [[]], 0
    for name, header in headers.items():
        if filled > limit:
            shards, filled = [*shards, []], 0
        shards[-1].append((name, *header))
        filled += sizes[name]
    count, files = len(shards), {}
    for index, contents in enumerate(shards):
        numbers = {"index": index, "number": index + 1, "last": count - 1, "beyond": count + 5}
        file = pattern.format(count=count, **numbers)
        header, placed = lay_out(file, contents, {"format": "pt"})
        with (folder / file).open("wb") as stream:
            stream.write(header)
            for tensor in placed if values else ():
                array = np.asarray(values[tensor.name])
                is_packed = array.dtype == np.uint8
                stream.write(
                    (array if is_packed else array.astype(numpy_dtype(tensor.dtype))).tobytes()
                )
            stream.truncate(placed[-1].offset + placed[-1].size)
        files |= {tensor.name: file for tensor in placed}
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
    _write_json(folder / "model.safetensors.index.json", index)


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("names", nargs="*", help="all, if none is given")
    parser.add_argument("--full", action="store_true", help="real sizes, with holes for values")
    parser.add_argument("--plain", action="store_true", help="the same values, unquantized")
    options = parser.parse_args()
    for name in options.names or published():
        print(write_stand_in(options.output / name, name, full=options.full, plain=options.plain))
