"""Static scales of activations and of the KV cache, beside llmcompressor's on the same tokens.

    python bench/activation_scales.py PEER_FOLDER [--text FILE] [MODEL ...]

PEER_FOLDER holds llmcompressor and the versions that it pins, from `pip install --target`. A model
is `dense`, `moe`, a folder or a Hub id. The table gives our range over theirs, so a ratio over 1
clips less.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from tables import print_table

import streamq
from streamq.api.planner import Planner
from streamq.engine.runners.resources import Resources
from streamq.planning.options import Options

# transformers would take our kernels.py for the package of that name, so it is imported later.
sys.modules["kernels"] = None

Tokens = np.ndarray
TOKENS = 1024
ENDINGS = ".input_scale", ".input_global_scale", ".k_scale", ".v_scale"
PRESETS = ("FP8", "NVFP4")
_SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TINY = {"dense": ("llama", {}), "moe": ("qwen3_moe", _EXPERTS)}
# It prints much, so its answer replaces the job's file.
_PEER = """
import json, sys, torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM
job = json.load(open(sys.argv[1]))
rows = [{"input_ids": torch.tensor([row]), "attention_mask": torch.ones(1, len(row), dtype=int)}
        for row in job["tokens"]]
found = {}
for preset in job["presets"]:
    model = AutoModelForCausalLM.from_pretrained(job["source"], dtype=job["dtype"])
    cache = QuantizationArgs(num_bits=8, type="float", strategy="tensor", observer=job["observer"])
    recipe = QuantizationModifier(
        targets="Linear", scheme=preset, ignore=["lm_head", "re:.*mlp.gate$"], kv_cache_scheme=cache
    )
    loader = torch.utils.data.DataLoader(rows, batch_size=None)
    oneshot(model=model, recipe=recipe, dataset=loader, processor=object(), **job["options"])
    endings = tuple(job["endings"])
    found[preset] = {n: float(t) for n, t in model.state_dict().items() if n.endswith(endings)}
json.dump(found, open(sys.argv[1], "w"))
"""


def source_of(name: str, folder: Path) -> str:
    import tokenizers
    import transformers

    if name not in TINY:
        return name
    torch.manual_seed(0)
    model_type, settings = TINY[name]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / name)
    words = {f"w{number}": number for number in range(_SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / name)
    return str(folder / name)


def random_text(folder: Path) -> Path:
    numbers = np.random.default_rng(0).integers(3, _SIZES["vocab_size"], TOKENS)
    (text := folder / "text.txt").write_text(" ".join(f"w{number}" for number in numbers))
    return text


def tokens_for(source: str, text: Path) -> Tokens:
    """Those that our jobs draw."""
    options = Options(source, recipe=PRESETS[0], text=text, tokens=TOKENS)
    return Planner(options, Resources(None, None)).as_ordered().rounding.tokens


def our_scales(source: str, text: Path, preset: str, output: Path) -> dict[str, float]:
    streamq.quantize(source, output, recipe=preset, kv_cache="fp8", text=text, tokens=TOKENS)
    scales = {}
    for path in output.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            scales |= {n: float(file.get_tensor(n)) for n in names if n.endswith(ENDINGS)}
    return scales


def peer_scales(peer: Path, job: dict[str, object], folder: Path) -> dict[str, dict[str, float]]:
    (file := folder / "job.json").write_text(json.dumps(job))
    environment = os.environ | {"PYTHONPATH": str(peer)}
    command = [sys.executable, "-c", _PEER, file]
    run = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr[-3000:])
    return json.loads(file.read_text())


def ratios(ours: dict[str, float], theirs: dict[str, float]) -> dict[str, list[float]]:
    """A global scale is inverse to its range. For experts, also to their layer's widest."""
    assert ours.keys() == theirs.keys(), sorted(ours.keys() ^ theirs.keys())[:5]
    found: dict[str, list[float]] = defaultdict(list)
    by_layer: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name, scale in ours.items():
        ratio = theirs[name] / scale if "global" in name else scale / theirs[name]
        kind = "cache" if name.endswith((".k_scale", ".v_scale")) else "dense"
        if ".experts." in name:
            kind = "experts' down" if "down_proj" in name else "experts' gate and up"
            by_layer[kind, name.partition(".experts.")[0]].append(ratio)
        found[kind].append(ratio)
    for (kind, _), own in by_layer.items():
        found[f"{kind}, to the layer's widest"].append(min(own))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("models", nargs="*", default=list(TINY))
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "README.md")
    parser.add_argument("--dtype", default="float32", help="in which llmcompressor computes")
    parser.add_argument("--observer", help="llmcompressor's for the cache, if not its default")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON, for its oneshot")
    given, rows = parser.parse_args(), []
    for name in given.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            source = source_of(name, folder)
            text = random_text(folder) if name in TINY else given.text
            tokens = tokens_for(source, text).tolist()
            job = {"source": source, "tokens": tokens, "presets": PRESETS, "endings": ENDINGS}
            job |= {"dtype": given.dtype, "observer": given.observer, "options": given.options}
            theirs = peer_scales(given.peer.absolute(), job, folder)
            for preset in PRESETS:
                ours = our_scales(source, text, preset, folder / preset)
                for kind, own in ratios(ours, theirs[preset]).items():
                    figures = (f"{pick(own):.3f}" for pick in (min, statistics.median, max))
                    rows.append((name, preset, kind, len(own), *figures))
    print_table(("Model", "Preset", "Scales", "Count", "Least", "Median", "Most"), rows)


if __name__ == "__main__":
    main()
