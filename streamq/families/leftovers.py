"""What training and earlier quantizing leave in a checkpoint: removed, or else refused."""

import dataclasses
import math
import re
from collections.abc import Callable

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.side_files import MODULES
from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.models.roles import TOWER

_ADAPTER_FILES = ("adapter_model.safetensors", "adapters.safetensors")  # PEFT's, and mlx-lm's.
_MERGE = "with PEFT's merge_and_unload() and save_pretrained(), or with mlx_lm.fuse"
_ADAPTER = re.compile(
    r"\.(lora_(embedding_)?[AaBb]|lora_(down|up|magnitude_vector)|modules_to_save|original_module"
    r"|trainable_tokens_delta|ia3_l|(hada|lokr)_w[12]\w*|(b?oft|vera_lambda)_[a-zA-Z])(\.|$)"
)
_FACTOR = re.compile(r"\.(parametrizations\.weight\.original\d*|weight_(v|orig))$")
# torch.compile, FSDP, activation checkpointing, Lightning, and PEFT once its adapter is gone.
_WRAPPER = re.compile(
    r"(?<![^.])(_orig_mod|_(fsdp|checkpoint)_wrapped_module|_(fpw|forward|original)_module"
    r"|base_layer(?=\.(weight|bias)))\."
)
_OUTER_WRAPPERS = re.compile(r"(module\.|base_model\.model\.)+")  # DDP and DeepSpeed; PEFT.
_OF_ACTIVATIONS = re.compile(
    r"([._]activation_scale|\.qscale_act|\.input_scale_ub|_proj_input_scale|_quantizer\._amax"
    r"|\.(in|out)put_(scale|global_scale|zero_point)"
    r"|(attn|attention|mixer|_proj)\.(q|k|v|kv|prob)_(scale|zero_point)"
    r"|\.k_proj\.k_bias|\.v_proj\.v_bias)$"
)
_OF_WEIGHTS = re.compile(r"(.*\.weight)_(scale|scale_inv|scale_2|global_scale|zero_point|shape)")
_EMBEDDING = "embed_tokens.weight"


def without_leftovers(checkpoint: Checkpoint, with_base_prefix: bool = False) -> Checkpoint:
    """As if the model had been saved on its own, once trained.

    `with_base_prefix` is for targets that keep its names. A family knows them without one.
    """
    if checkpoint.is_clean or checkpoint.gguf_metadata:
        return checkpoint
    _refuse_adapter_files(checkpoint)
    _refuse_unmerged(checkpoint)
    checkpoint = _renamed(checkpoint, _unwrapped)
    names = checkpoint.tensors
    if f"model.model.{_EMBEDDING}" in names and all(name.startswith("model.") for name in names):
        checkpoint = _renamed(checkpoint, lambda name: name.removeprefix("model."))  # A trainer's.
    if with_base_prefix and _is_bare_decoder(checkpoint):
        checkpoint = _renamed(checkpoint, lambda n: n if n.startswith("lm_head") else f"model.{n}")
    unused = {name: t for name, t in checkpoint.tensors.items() if _is_unused(t, checkpoint)}
    return dataclasses.replace(
        checkpoint,
        tensors={name: t for name, t in checkpoint.tensors.items() if name not in unused},
        unneeded=(*checkpoint.unneeded, *unused.values()),
        is_clean=True,
    )


def _is_bare_decoder(checkpoint: Checkpoint) -> bool:
    """Whether it was saved without the model around it, yet under that model's config."""
    classes, names = str((checkpoint.config or {}).get("architectures")), checkpoint.tensors
    return (
        _EMBEDDING in names
        and any(name.startswith("layers.") for name in names)
        and "ForCausalLM" in classes
        and MODULES not in checkpoint.side_files  # sentence-transformers loads it bare.
    )


def _refuse_adapter_files(checkpoint: Checkpoint) -> None:
    if adapter := next((name for name in _ADAPTER_FILES if name in checkpoint.weight_files), None):
        raise InputError(
            f"{checkpoint.source.folder.locate(adapter)} is a LoRA adapter, not a model. Merge it "
            f"into its base model first, {_MERGE}."
        )


def _refuse_unmerged(checkpoint: Checkpoint) -> None:
    tensors, place = checkpoint.tensors, checkpoint.source.locate()
    wrapped = {name.partition(".base_layer.")[0] for name in tensors if ".base_layer." in name}
    for name, tensor in tensors.items():
        steps = name.split(".") if wrapped and ".base_layer." not in name else []
        is_beside_base = any(".".join(steps[:n]) in wrapped for n in range(1, len(steps)))
        if is_beside_base or _ADAPTER.search(name):
            raise InputError(
                f"{place} holds a LoRA or other adapter that is not merged into its weights, such "
                f"as {name}. Merge it first, {_MERGE}."
            )
        # Audio models are published with weight norm, and their runtimes expect it.
        is_decoder = ".layers." in f".{name}" and not re.match(TOWER, name)
        if len(tensor.shape) == 2 and _FACTOR.search(name) and is_decoder:
            raise InputError(
                f"{place} holds {name}, from which weight norm, pruning or another parametrization "
                "computes a weight. Merge that first, with remove_parametrizations(), "
                "remove_weight_norm() or prune.remove() of torch.nn.utils, and save the model."
            )
        if name.endswith("flat_param"):
            raise InputError(
                f"{place} holds {name}, in which FSDP has flattened many weights. Save the model "
                "with a full state dict, or run `accelerate merge-weights`."
            )


def _unwrapped(name: str) -> str:
    name = _WRAPPER.sub("", name)
    return name[outer.end() :] if (outer := _OUTER_WRAPPERS.match(name)) else name


def _renamed(checkpoint: Checkpoint, new_name: Callable[[str], str]) -> Checkpoint:
    def renamed(tensor: StoredTensor) -> StoredTensor:
        if (name := new_name(tensor.name)) == tensor.name:
            return tensor
        if isinstance(tensor, PackedTensor):
            return replace(tensor, name=name, parts=tuple(map(renamed, tensor.parts)))
        return replace(tensor, name=name)

    tensors: dict[str, StoredTensor] = {}
    for tensor in map(renamed, checkpoint.tensors.values()):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            first, second, *_ = (n for n in checkpoint.tensors if new_name(n) == tensor.name)
            raise InputError(
                f"{checkpoint.source.locate()} holds both {first} and {second}, which are one "
                "tensor under two names. Remove the copy that does not belong."
            )
    unneeded = tuple(map(renamed, checkpoint.unneeded))
    return dataclasses.replace(checkpoint, tensors=tensors, unneeded=unneeded)


def _is_unused(tensor: StoredTensor, checkpoint: Checkpoint) -> bool:
    name = tensor.name
    if name.endswith((".weight", ".bias")):
        return False
    if name.endswith("._extra_state"):  # Transformer Engine's statistics.
        return True
    if _OF_ACTIVATIONS.search(name):
        # A model's own parameters may have such names, but a quantizer's are few numbers.
        is_few = math.prod(tensor.shape) == 1
        is_certain = name.endswith(("activation_scale", "_amax", "_proj.input_scale"))
        is_of_cache = name.endswith((".k_scale", ".v_scale", ".kv_scale")) and is_few
        is_quantizer = is_few or len(tensor.shape) > 1 or "_proj" in name
        return is_certain or is_of_cache or (bool(checkpoint.quant_method) and is_quantizer)
    scaled = (match := _OF_WEIGHTS.fullmatch(name)) and checkpoint.tensors.get(match[1])
    if not scaled or len(scaled.shape) < 2 or scaled.dtype not in QUANTIZABLE:
        return False
    # compressed-tensors keeps a weight's scale when it holds the weight's own values.
    if isinstance(scaled, PackedTensor) or checkpoint.quant_method == "compressed-tensors":
        return True
    raise InputError(
        f"{checkpoint.source.locate()}: {scaled.name} is {scaled.dtype}, yet has {name} beside it, "
        "and nothing shows whether that has been applied. Start from the model as it was "
        "published, or remove the scales if the weights include them."
    )
