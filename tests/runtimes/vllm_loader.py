"""Builds vLLM's own model classes as it would for an H100, and runs their `load_weights` on a CPU.

    $STREAMQ_TEST_VLLM vllm_loader.py [--towers] [--sketches] FOLDER ...

It prints a line of JSON for each folder, in order. Nothing is computed.

    folder, model   The argument, and the classes that were built: the model's, then its drafter's.
    unbuilt         Why vLLM could not build the model, or null.
    rejected        {tensor: error}, for one of each kind that `load_weights` raises on.
    unloaded        The parameters that it leaves unfilled, wholly or in part.
    loads           Whether there was none of these three.
    unbuilt_drafter Why only the drafter could not be built. A source may have that fault too.
    sketches        {parameter: a few random projections of its decoded values}. Those of an output
                    are near those of its source only if each value landed in the same place.
    scales          {parameter: values}, of the scales that are one number for a matrix or a cache.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm_without_gpu import pretend_h100

_PREDICTION_LAYER = re.compile(r"(^|\.)(mtp|eh_proj)\.")
_TOWER = re.compile(r"vision|visual|audio|projector")
_PART_OF_WEIGHT = re.compile(r"(weight|input)_(scale|scale_inv|zero_point|shape|global_scale)$")
_SINGLE_SCALE = re.compile(r"(_global|input|\.k|\.v)_scale$")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_SKETCH_SIZE = 64
_SHARED_WITH_DRAFTER = ("embed_tokens.weight", "lm_head.weight", "shared_head.head.weight")


def build(folder, scratch, towers, drafter):
    """The model, or the drafter that is made of its prediction layers, and vLLM's settings."""
    from vllm import config, distributed
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    own = config.ModelConfig(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=64,
        language_model_only=not towers,
    )
    drafting = None
    if drafter:
        drafting = config.SpeculativeConfig(
            method="mtp",
            num_speculative_tokens=1,
            target_model_config=own,
            target_parallel_config=config.ParallelConfig(),
        )
    settings = config.VllmConfig(model_config=own, speculative_config=drafting)
    with config.set_current_vllm_config(settings), set_default_torch_dtype(own.dtype):
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/ranks", 0, "gloo")
            distributed.initialize_model_parallel()
        built = drafting.draft_model_config if drafter else own
        return initialize_model(settings, model_config=built), settings


def stored_parameters(model):
    """Those that a checkpoint has to fill. The KV cache's scales have defaults."""
    from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

    return {
        f"{path}.{name}".lstrip("."): parameter.data
        for path, module in model.named_modules()
        if not isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.numel() and not _is_unused(module, name)
    }


def _is_unused(module, name):
    """NVFP4 experts have room for these even where their inputs stay unquantized."""
    method = getattr(module, "quant_method", None)
    return name.endswith("input_global_scale") and getattr(method, "use_a16", False)


def load(model, tensors):
    """Returns what it rejects. vLLM stops at the first, so the next try is without that kind."""
    rejected, left = {}, dict(tensors)
    while True:
        given = ["the checkpoint"]
        try:
            model.load_weights(_noting(left, given))
            return rejected
        except Exception as error:
            rejected[given[-1]] = _brief(error)
            if given[-1] not in left:
                return rejected
            left = {n: t for n, t in left.items() if _kind(n) != _kind(given[-1])}


def _noting(tensors, given):
    for name, tensor in tensors.items():
        given.append(name)
        yield name, tensor
    given.append("the checkpoint")


def _kind(name):
    return re.sub(r"\.\d+\.", ".", name.partition(".weight_")[0])


def _brief(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{type(error).__name__}: {str(error)[:300]} ({Path(place.filename).name}:{place.lineno})"
    )


def is_unfilled(values):
    """Every bit was set beforehand. That is no number, or a whole row of the largest code."""
    if values.is_floating_point():
        return bool(values.isnan().any())
    return bool((values.contiguous().view(torch.uint8) == 255).all(-1).any())


def decoded(name, parameters, bits):
    """From the layout in which vLLM holds a weight before it repacks it for a kernel."""
    stem, codes = name.removesuffix("_packed"), parameters[name]
    if (scales := parameters.get(f"{stem}_scale")) is None:
        return codes.float()
    if codes.dtype == torch.int32:
        values = _unpacked(codes, bits) - 2 ** (bits - 1)
        if (zeros := parameters.get(f"{stem}_zero_point")) is not None:
            values -= _spread(_unpacked(zeros.mT, bits).mT - 2 ** (bits - 1), values)
    else:
        values = _E2M1[_unpacked(codes, 4)] if codes.dtype == torch.uint8 else codes.float()
    scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if scales.ndim < values.ndim:
        return values * _of_first_part(scales, values)
    values = values * _spread(scales, values)
    if (whole := parameters.get(f"{stem}_global_scale")) is not None:
        values /= _of_first_part(whole, values)
    return values


def _of_first_part(scales, values):
    """The parts of a joined matrix should agree."""
    return scales.reshape(*values.shape[:-2], -1, 1)[..., :1, :]


def _unpacked(words, bits):
    shifts = torch.arange(0, 8 * words.element_size(), bits)
    return (words.long()[..., None] >> shifts & 2**bits - 1).flatten(-2)


def _spread(scales, values):
    for axis in (-2, -1):
        size, count = values.shape[axis], scales.shape[axis]
        block = size // count if size % count == 0 else 128
        scales = scales.repeat_interleave(block, axis).narrow(axis, 0, size)
    return scales


def sketches(model):
    parameters, found = stored_parameters(model), {}
    for name in parameters:
        if _PART_OF_WEIGHT.search(name) or not parameters[name].dim():
            continue
        module = model.get_submodule(name.rpartition(".")[0])
        scheme = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        values = decoded(name, parameters, getattr(scheme, "num_bits", 32)).nan_to_num(0)
        matrix = values.reshape(-1, values.shape[-1])
        random = torch.Generator().manual_seed(0)
        left, right = (torch.randn(n, _SKETCH_SIZE, generator=random) for n in matrix.shape)
        found[name.removesuffix("_packed")] = (left * (matrix @ right)).sum(0).tolist()
    return found


def single_scales(model):
    of_caches = {n: p for n, p in model.named_parameters() if n.endswith((".k_scale", ".v_scale"))}
    parameters = stored_parameters(model) | of_caches
    return {
        name: values.tolist()
        for name, values in parameters.items()
        if _SINGLE_SCALE.search(name)
        or (
            name.endswith("weight_scale")
            and values.ndim < parameters.get(name.removesuffix("_scale"), values).ndim
        )
    }


def verdict(folder, towers, sketched, scratch):
    from vllm.config import set_current_vllm_config

    found = {"folder": str(folder), "model": [], "rejected": {}, "unloaded": []}
    found |= {"unbuilt": None, "unbuilt_drafter": None, "sketches": {}, "scales": {}}
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= {n: t for n, t in load_file(file).items() if towers or not _TOWER.search(n)}
    for drafter in [False, True][: 1 + any(map(_PREDICTION_LAYER.search, tensors))]:
        try:
            model, settings = build(folder, scratch, towers, drafter)
        except Exception as error:
            traceback.print_exc()
            found["unbuilt_drafter" if drafter else "unbuilt"] = _brief(error)
            break
        found["model"].append(type(model).__name__)
        for values in stored_parameters(model).values():
            values.untyped_storage().fill_(255)
        with set_current_vllm_config(settings):
            found["rejected"] |= load(model, tensors)
        found["unloaded"] += [
            name
            for name, values in stored_parameters(model).items()
            if (towers or not _TOWER.search(name))
            and not (drafter and name.endswith(_SHARED_WITH_DRAFTER))
            and is_unfilled(values)
        ]
        found["scales"] |= {"drafter." * drafter + n: v for n, v in single_scales(model).items()}
        if sketched:
            found["sketches"] |= {
                "drafter." * drafter + name: sketch
                for name, sketch in sketches(model).items()
                if not (drafter and name.endswith(_SHARED_WITH_DRAFTER))
            }
    return found | {"loads": not (found["unbuilt"] or found["rejected"] or found["unloaded"])}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--towers", action="store_true", help="Build vision and audio parts too.")
    parser.add_argument("--sketches", action="store_true", help="Sketch the loaded values.")
    parser.add_argument("folders", nargs="+", type=Path)
    given = parser.parse_args()
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to the standard output.
    pretend_h100()
    for folder in given.folders:
        # vLLM takes long to import, and keeps each model's layers and settings in globals.
        if not (child := os.fork()):
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    found = verdict(folder, given.towers, given.sketches, scratch)
                print(json.dumps(found), file=results, flush=True)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if os.waitpid(child, 0)[1]:
            sys.exit(f"The check of {folder} crashed.")


if __name__ == "__main__":
    main()
