"""Which attention layers get scales for an FP8 cache, and which models can have none."""

import re
from collections import defaultdict

from streamq.errors import InputError
from streamq.models.peak_names import KEY_PROJECTIONS, input_peak_name
from streamq.models.weights import TargetTensor
from streamq.targets.compressed.modules import ModuleModel

SCHEME = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "tensor"}
# Runtimes store these in layouts of their own, where a scale means something else or nothing.
_OTHER_CACHES = {
    re.compile(r"\.(kv_a_proj\w*|kv_b_proj|kv_proj|wkv\w*)\."): "caches a latent vector",
    re.compile(r"\.(indexer|index_\w+_proj)\."): "also caches the keys of an indexer",
    re.compile(r"\.[kv]_conv1d\."): "keeps a recurrent state",
}


def key_projections(model: ModuleModel) -> list[TargetTensor]:
    """One for each cache that a forward pass fills. Refuses a model with caches of other kinds."""
    modules: dict[str, dict[str, TargetTensor]] = defaultdict(dict)
    for tensor in model.tensors:
        weight = tensor.weights[0]
        if weight.expert is not None or input_peak_name(weight) not in model.run_weights:
            continue
        for pattern, kind in _OTHER_CACHES.items():
            if len(weight.shape) > 1 and pattern.search(tensor.name):
                raise _refusal(model, f"the layer with {tensor.name} {kind}")
        parent, _, last = tensor.name.removesuffix(".weight").rpartition(".")
        modules[parent][last] = tensor
    found = []
    for parent, own in modules.items():
        if keys := [own[name] for name in KEY_PROJECTIONS if name in own]:
            found.append(keys[0])
        elif "q_proj" in own:
            raise _refusal(model, f"{parent} borrows the keys of another layer")
    if not found:
        raise _refusal(model, f"none of its layers has a {' or '.join(KEY_PROJECTIONS)}")
    return found


def _refusal(model: ModuleModel, cause: str) -> InputError:
    return InputError(
        f"--kv-cache has scales for plain keys and values, and in "
        f"{model.checkpoint.source.locate()} {cause}. Leave out --kv-cache."
    )
