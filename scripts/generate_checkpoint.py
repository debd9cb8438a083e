"""Writes a checkpoint of random weights, of any size, in a few MiB of memory.

python scripts/generate_checkpoint.py OUT --experts 256 --layers 2
"""

import argparse
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamq.checkpoints.side_files import CONFIG, INDEX
from streamq.containers.dtypes import (
    NUMPY_NAMES,
    QUANTIZABLE,
    Shape,
    byte_size,
    numpy_dtype,
)
from streamq.containers.safetensors_file import lay_out
from streamq.families.matching import Spelling, place
from streamq.families.registry import load_family
from streamq.models.config import read_config
from streamq.models.roles import Role
from streamq.sizes import GiB, parse_size

# Those whose whole config follows from the few sizes that `generate` takes.
FAMILIES = ("granitemoe", "llama", "mixtral", "qwen2", "qwen3", "qwen3_moe")

_BYTE_VOCABULARY = 258
_RUN = 2**22  # Values written at once.
_FRESH_UP_TO = 2**18  # Larger tensors are windows of one pool: drawing would be slower than disks.


def model_config(
    family: str, layers: int, experts: int, hidden: int, width: int, vocabulary: int
) -> dict[str, Any]:
    config: dict[str, Any] = {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(2, hidden // 64),
        "num_key_value_heads": max(1, hidden // 128),
        "head_dim": min(64, hidden // 2),
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if key := load_family(family).experts:
        config |= {key: experts, "num_experts_per_tok": min(2, experts)}
    if family == "qwen3_moe":
        config["moe_intermediate_size"] = width
    return config


class Tensor(NamedTuple):
    role: Role
    dtype: str
    shape: Shape


def family_tensors(
    family: str, values: dict[str, Any], dtype: str, fused: bool = False
) -> dict[str, Tensor]:
    """Every tensor that a config implies, under its published name."""
    config = read_config(values, CONFIG, load_family(family))
    logic, tensors = config.family.logic, {}
    for spec, layer, expert in config.expected_weights(logic.prediction_layers(config)):
        is_fused = bool(spec.fused) and (fused or not spec.names)
        name = (spec.fused if is_fused else spec.names)[0]
        if not expert:  # The first expert's shape serves the others.
            spelling = Spelling.FUSED if is_fused else Spelling.OWN
            tensor = Tensor(spec.role, dtype, place(config, spec, spelling, layer).stored_shape)
        tensors[config.name_of(name, layer, expert)] = tensor
    return tensors


class RandomValues:
    def __init__(self, seed: int, dtype: str) -> None:
        self.random = np.random.default_rng(seed)
        self.dtype = numpy_dtype(dtype)
        self.pool: np.ndarray | None = None

    def runs(self, tensor: Tensor) -> Iterator[np.ndarray]:
        role, _, shape = tensor
        count = math.prod(shape)
        if count <= _FRESH_UP_TO:
            noise = self.random.standard_normal(count, np.float32)
            values = 1 + 0.2 * noise if role is Role.NORM else noise / math.sqrt(shape[-1])
            yield values.astype(self.dtype)
            return
        if self.pool is None:
            self.pool = (0.02 * self.random.standard_normal(2 * _RUN, np.float32)).astype(
                self.dtype
            )
        for start in range(0, count, _RUN):
            offset = self.random.integers(_RUN)
            yield self.pool[offset : offset + min(_RUN, count - start)]


def _tokenizer(vocabulary: int) -> dict[str, Any]:
    words = ["<unk>", *(f"w{number}" for number in range(1, min(vocabulary, 1024)))]
    model = {
        "type": "WordLevel",
        "unk_token": "<unk>",
        "vocab": {w: i for i, w in enumerate(words)},
    }
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }


def byte_tokenizer() -> dict[str, Any]:
    """The smallest that GGUF can hold: GPT-2's spelling of each byte, and one merge."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = map(chr, [*visible, *range(256, 512 - len(visible))])
    vocab = {token: number for number, token in enumerate(["<unk>", *letters, "th"])}
    matching = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<unk>", "special": True, **matching}],
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocab, "merges": ["t h"]},
    }


def generate(
    output: Path,
    family: str = "qwen3_moe",
    layers: int = 2,
    experts: int = 256,
    hidden: int = 128,
    width: int = 64,
    vocabulary: int = 256,
    dtype: str = "BF16",
    fused: bool = False,
    shard_size: int = 4 * GiB,
    seed: int = 0,
    headers_only: bool = False,
    for_gguf: bool = False,
    **overrides: Any,
) -> Path:
    """With `headers_only` the weights are holes in the files, which read as zeros."""
    if for_gguf:
        vocabulary = max(vocabulary, _BYTE_VOCABULARY)
        if family == "qwen3_moe":  # llama.cpp has no other routing.
            overrides = {"norm_topk_prob": True} | overrides
    config = model_config(family, layers, experts, hidden, width, vocabulary) | overrides
    config["torch_dtype"] = NUMPY_NAMES[dtype]
    runs = None if headers_only else RandomValues(seed, dtype).runs
    write_checkpoint(output, config, family_tensors(family, config, dtype, fused), runs, shard_size)
    if for_gguf:
        _write_json(output / "tokenizer.json", byte_tokenizer())
    return output


def write_checkpoint(
    output: Path,
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    runs: Callable[[Tensor], Iterable[np.ndarray]] | None,
    shard_size: int = 4 * GiB,
) -> Path:
    """`runs` gives a tensor's values, a part at a time. Without it they are holes."""
    shards: list[list[tuple[str, str, Shape]]] = [[]]
    filled = 0
    for name, (_, dtype, shape) in tensors.items():
        if filled and filled + byte_size(dtype, shape) > shard_size:
            shards.append([])
            filled = 0
        shards[-1].append((name, dtype, shape))
        filled += byte_size(dtype, shape)

    output.mkdir(parents=True)
    index = {}
    for number, contents in enumerate(shards, 1):
        numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = f"model{numbering}.safetensors"
        header, placed = lay_out(file, contents, {"format": "pt"})
        with (output / file).open("wb") as stream:
            stream.write(header)
            if runs:
                for tensor in placed:
                    stream.writelines(run.view(np.uint8) for run in runs(tensors[tensor.name]))
            stream.truncate(placed[-1].offset + placed[-1].size)
        index |= {tensor.name: file for tensor in placed}

    _write_json(output / CONFIG, config)
    if len(shards) > 1:
        _write_json(output / INDEX, {"metadata": {}, "weight_map": index})
    write_tokenizer(output, config["vocab_size"])
    return output


def write_tokenizer(folder: Path, vocabulary: int) -> None:
    _write_json(folder / "tokenizer.json", _tokenizer(vocabulary))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<unk>"}
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    parser.add_argument("--family", choices=FAMILIES)
    for name in ("layers", "experts", "hidden", "width", "vocabulary", "seed"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--dtype", choices=QUANTIZABLE)
    parser.add_argument("--shard-size", type=lambda size: parse_size(size, "--shard-size"))
    parser.add_argument("--fused", action="store_true", help="store experts in 3-D tensors")
    parser.add_argument("--headers-only", action="store_true", help="leave the weights as holes")
    parser.add_argument("--for-gguf", action="store_true", help="give it a tokenizer of bytes")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already")
    print(f"Generated {generate(**vars(arguments))}")


if __name__ == "__main__":
    main()
