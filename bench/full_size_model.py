"""A stand-in for Qwen3-Next-80B-A3B: its shape and names, with generated weights.

PYTHONPATH=scripts python bench/full_size_model.py --layers 4       # serves it, and prints the URL
PYTHONPATH=scripts python bench/full_size_model.py --layers 4 OUT   # writes it
"""

import argparse
import contextlib
import itertools
import json
import re
import string
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
from generate_checkpoint import Tensor, byte_tokenizer, family_tensors, write_checkpoint
from loopback import serving
from pooled_weights import PooledServer, PooledWeights

from streamq.models.roles import Role

CONFIG = {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "tie_word_embeddings": False,
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "hidden_size": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "partial_rotary_factor": 0.25,
    "rope_theta": 10_000_000,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "intermediate_size": 5120,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_SHARD_SIZE = 4 * 10**9
_POOL = 2**24 - 3  # A prime, so that the rows of a tensor that wraps around do not repeat.
_SMALL_POOL = 2**16 + 1
_ADDED_TOKENS = 267  # The real tokenizer is this much shorter than the embedding.
_OTHER_MAKERS = re.compile(r"mtp\.layers\.0\.(enorm|hnorm|eh_proj|shared_head|embed_tokens)")
_KINDS = {
    "A_log": "decay",
    "dt_bias": "step",
    "conv1d.weight": "convolution",
    "linear_attn.norm.weight": "norm",
}


def stand_in(folder: Path, predicts: bool = True, **changes: int) -> PooledWeights:
    """`changes` are to the config. With `predicts` it has the prediction layer, as published."""
    config = CONFIG | changes
    config["num_experts_per_tok"] = min(config["num_experts_per_tok"], config["num_experts"])
    write_checkpoint(folder, config, _tensors(config, predicts), None, _SHARD_SIZE)
    (folder / "tokenizer.json").write_text(json.dumps(_tokenizer(config["vocab_size"])))
    return PooledWeights(folder, _pools(), _kind_of)


def _tensors(config: dict[str, Any], predicts: bool) -> dict[str, Tensor]:
    tensors, hidden = family_tensors("qwen3_next", config, "BF16"), config["hidden_size"]
    tensors["mtp.fc.weight"] = Tensor(Role.LINEAR, "BF16", (hidden, 2 * hidden))
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = Tensor(Role.NORM, "BF16", (hidden,))
    names = (n for n in tensors if not _OTHER_MAKERS.match(n) and (predicts or n[:4] != "mtp."))
    return {name: tensors[name] for name in sorted(names, key=_module_order)}


def _module_order(name: str) -> tuple[int, list[int]]:
    """Shards are filled in this order, so one may end between two experts."""
    parts = ("model.embed_tokens", "model.layers", "model.norm", "lm_head", "mtp")
    part = next(number for number, start in enumerate(parts) if name.startswith(start))
    return part, [int(number) for number in re.findall(r"\.(\d+)(?=\.)", name)]


def _pools() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    steps = np.exp(random.uniform(np.log(1e-3), np.log(0.1), _SMALL_POOL))
    return {
        "matrix": 0.02 * random.standard_normal(_POOL, np.float32),
        "norm": random.normal(1, 0.1, _SMALL_POOL),
        "norm less one": random.normal(0, 0.1, _SMALL_POOL),
        "convolution": random.normal(0, 0.3, _SMALL_POOL),
        "decay": np.log(random.uniform(1, 16, _SMALL_POOL)),
        "step": np.log(np.expm1(steps)),  # The model takes its softplus.
    }


def _kind_of(name: str) -> str:
    usual = "norm less one" if "norm" in name else "matrix"
    return next((kind for ending, kind in _KINDS.items() if name.endswith(ending)), usual)


def _tokenizer(vocabulary: int) -> dict[str, Any]:
    """As long as the real one, since a job holds it in memory."""
    tokenizer = byte_tokenizer()
    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    letters = string.ascii_letters + string.digits
    words = ("".join(each) for n in (2, 3) for each in itertools.product(letters, repeat=n))
    new = (word for word in words if word not in vocab)
    for word in itertools.islice(new, max(0, vocabulary - _ADDED_TOKENS - len(vocab))):
        vocab[word] = len(vocab)
        merges.append(f"{word[:-1]} {word[-1]}")
    return tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, nargs="?", help="a folder that does not exist yet")
    sizes = {"layers": "num_hidden_layers", "experts": "num_experts", "vocabulary": "vocab_size"}
    for name, key in sizes.items():
        parser.add_argument(f"--{name}", dest=key, type=int, default=CONFIG[key], metavar="N")
    parser.add_argument("--no-mtp", dest="predicts", action="store_false", help="saves 3.3 GB")
    options = vars(parser.parse_args())
    if (output := options.pop("output")) and output.exists():
        parser.error(f"{output} exists already")
    with tempfile.TemporaryDirectory() as folder:
        weights = stand_in(Path(folder) / "model", **options)
        if output:
            weights.write(output)
            return
        with serving(PooledServer(weights), "model") as url, contextlib.suppress(KeyboardInterrupt):
            print(url, flush=True)
            threading.Event().wait()


if __name__ == "__main__":
    main()
