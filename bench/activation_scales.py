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
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tables import print_table

from streamq.api.planner import Planner
from streamq.engine.runners.resources import Resources
from streamq.families.recognition import recognize
from streamq.models.weights import read_values
from streamq.planning.options import Options
from streamq.planning.plan import Plan

# transformers would take our kernels.py for the package of that name, so it is imported later.
sys.modules["kernels"] = None

Tokens = np.ndarray
SEQUENCES, LENGTH = 4, 256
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
    endings = ".input_scale", ".input_global_scale", ".k_scale", ".v_scale"
    found[preset] = {n: float(t) for n, t in model.state_dict().items() if n.endswith(endings)}
json.dump(found, open(sys.argv[1], "w"))
"""


def source_of(name: str, folder: Path) -> str:
    import transformers

    if name not in TINY:
        return name
    torch.manual_seed(0)
    model_type, settings = TINY[name]
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / name)
    return str(folder / name)


def tokens_for(name: str, text: Path) -> Tokens:
    import transformers

    if name in TINY:
        return np.random.default_rng(0).integers(3, _SIZES["vocab_size"], (SEQUENCES, LENGTH))
    ids = transformers.AutoTokenizer.from_pretrained(name)(text.read_text("utf-8")).input_ids
    return np.array(ids[: SEQUENCES * LENGTH]).reshape(SEQUENCES, LENGTH)


def peaks_of(plan: Plan, tokens: Tokens) -> dict[str, float]:
    from streamq.forward.activation_peaks import ActivationPeaks
    from streamq.forward.forward_pass import ForwardPass

    checkpoint = plan.model.checkpoint
    forward, peaks = ForwardPass(recognize(checkpoint, None), tokens), ActivationPeaks()
    values = partial(read_values, checkpoint.source.folder)
    states, calls = forward.start(values)
    for layer in forward.layers:
        with peaks.of_cache(layer):
            forward.advance(layer, values, states, calls, peaks)
    return peaks.found


def our_scales(source: str, tokens: Tokens) -> dict[str, dict[str, float]]:
    """By preset, and by the name in a checkpoint."""
    scales, found = {}, None
    for preset in PRESETS:
        options = Options(source, recipe=preset, kv_cache="fp8")
        plan = Planner(options, Resources(None, None)).as_ordered()
        found = found or peaks_of(plan, tokens)
        own = plan.activation_scales_from(found)
        ending = "input_global_scale" if preset == "NVFP4" else "input_scale"
        scales[preset] = {n.removesuffix("weight") + ending: s for n, s in own.inputs.items()}
        for name, both in own.caches.items():
            attention = name.rsplit(".", 2)[0]
            scales[preset] |= {f"{attention}.{x}_scale": s for x, s in zip("kv", both, strict=True)}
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
            source, tokens = source_of(name, Path(scratch)), tokens_for(name, given.text)
            job = {"source": source, "tokens": tokens.tolist(), "presets": PRESETS}
            job |= {"dtype": given.dtype, "observer": given.observer, "options": given.options}
            theirs = peer_scales(given.peer.absolute(), job, Path(scratch))
            for preset, ours in our_scales(source, tokens).items():
                for kind, own in ratios(ours, theirs[preset]).items():
                    figures = (f"{pick(own):.3f}" for pick in (min, statistics.median, max))
                    rows.append((name, preset, kind, len(own), *figures))
    print_table(("Model", "Preset", "Scales", "Count", "Least", "Median", "Most"), rows)


if __name__ == "__main__":
    main()
