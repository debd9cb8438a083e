"""compressed-tensors' `quantization_config`, alone or in the whole config.

Its rules are ordered from the weakest, and planning/module_rules.py holds them against a model.
"""

from typing import Any

import msgspec

from streamq.checkpoints.packings.compressed import EVERY_LINEAR as EVERY_LINEAR
from streamq.checkpoints.packings.compressed import REGEX as REGEX
from streamq.checkpoints.packings.detection import quantization_block
from streamq.codecs.compressed import COMPRESSED_CODECS
from streamq.codecs.copy import COPY
from streamq.recipes.patterns import fold, rules_from
from streamq.recipes.recipe import BadRecipeError, Recipe, Rule
from streamq.recipes.schemes import SCHEMES, input_arguments, weight_arguments

DIALECT = TARGET = "compressed-tensors"


class _Arguments(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    strategy: str | None = None
    block_structure: list[int] | str | None = None
    dynamic: bool | str = False
    actorder: bool | str | None = None
    scale_dtype: str | None = None


class _ConfigGroup(msgspec.Struct):
    targets: list[str]
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None


class _QuantizationConfig(msgspec.Struct):
    config_groups: dict[
        str, _ConfigGroup | list[str]
    ]  # A list holds the targets of a named scheme.
    ignore: list[str] | None = None


def recognizes(content: dict[str, Any]) -> bool:
    block = quantization_block(content) or content
    return str(block.get("quant_method")).lower() == DIALECT or "config_groups" in block


def read(content: dict[str, Any]) -> Recipe:
    block = quantization_block(content) or content
    if block.get("kv_cache_scheme"):
        raise BadRecipeError("a recipe sets no kv_cache_scheme. Remove it, and give --kv-cache fp8")
    for key in ("sparsity_config", "transform_config"):
        if block.get(key):
            raise BadRecipeError(f"streamq does not write a {key}. Remove it")
    config = msgspec.convert(block, _QuantizationConfig)
    codecs: dict[str, str] = {}  # As in the library, the last group to list a target has it.
    for name, group in config.config_groups.items():
        try:
            codec = _named_codec(name) if isinstance(group, list) else _codec(group)
        except BadRecipeError as error:
            raise BadRecipeError(f"{name:.60}: {error}") from None
        codecs |= dict.fromkeys(group if isinstance(group, list) else group.targets, codec)
    if not codecs:
        raise BadRecipeError("its config_groups have no targets. Add one, such as Linear")
    default = codecs.pop(EVERY_LINEAR, COPY.name)
    if other := next((t for t in codecs if t[:1].isupper() and t.isidentifier()), None):
        raise BadRecipeError(
            f"streamq sees names, and knows no class but {EVERY_LINEAR}. In place of the target "
            f"{other:.60}, give a name or a {REGEX} pattern"
        )
    # Of the patterns that match, the library takes the first in alphabetical order.
    patterns = sorted((target for target in codecs if target.startswith(REGEX)), reverse=True)
    ignore = config.ignore or []
    ignored = [name for name in ignore if not name.startswith(REGEX)]
    rules = [
        *(_pattern(target, codecs[target]) for target in patterns),
        *rules_from(((t, c) for t, c in codecs.items() if not t.startswith(REGEX)), str),
        *(_pattern(target, COPY.name) for target in ignore if target.startswith(REGEX)),
        *([Rule(COPY.name, tensors=fold(ignored))] if ignored else []),
    ]
    groups = (group for group in config.config_groups.values() if isinstance(group, _ConfigGroup))
    ordered = any(group.weights and group.weights.actorder for group in groups)
    return Recipe(
        DIALECT, tuple(rules), default=default, target=TARGET, methods=("gptq",) * ordered
    )


def _pattern(target: str, codec: str) -> Rule:
    return Rule(codec, regex=target.removeprefix(REGEX))


def _named_codec(name: str) -> str:
    if name.upper() not in SCHEMES:
        raise BadRecipeError(f"streamq does not write that scheme. Use {', '.join(SCHEMES)}")
    return SCHEMES[name.upper()]


def _codec(group: _ConfigGroup) -> str:
    weights, inputs = group.weights, group.input_activations
    if group.output_activations:
        raise BadRecipeError("streamq does not write output_activations. Remove them")
    if weights is None and inputs is None:
        return COPY.name
    if weights and weights.actorder in (True, "group", "dynamic"):
        raise BadRecipeError(f"streamq does not write actorder {weights.actorder!r}. Remove it")
    fitting = [
        codec
        for codec in COMPRESSED_CODECS.values()
        if codec.rounding == "ct" and _essence(weights) == _written(weight_arguments(codec))
    ]
    for codec in fitting:
        if _essence(inputs) == _written(input_arguments(codec)):
            return codec.name
    what, unfit = ("input_activations", inputs) if fitting else ("weights", weights)
    shown = ", ".join(f"{k} {v}" for k, v in _essence(unfit).items() if v is not None) or "null"
    raise BadRecipeError(
        f"streamq does not write these {what} ({shown:.200}). Use those of {', '.join(SCHEMES)}"
    )


def _written(arguments: dict[str, Any] | None) -> dict[str, object]:
    return _essence(msgspec.convert(arguments, _Arguments | None))


def _essence(arguments: _Arguments | None) -> dict[str, object]:
    """What decides the stored form, in one spelling."""
    if arguments is None:
        return {}
    size, blocks = arguments.group_size, arguments.block_structure
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    scales = (arguments.scale_dtype or "").removeprefix("torch.")
    strategy = (arguments.strategy or implied).lower()
    return {
        "num_bits": arguments.num_bits,
        "type": arguments.type.lower(),
        "symmetric": arguments.symmetric,
        "dynamic": arguments.dynamic,
        "strategy": strategy,
        "group_size": None if size == -1 else size,
        "block_structure": "x".join(map(str, blocks)) if isinstance(blocks, list) else blocks,
        # Only these scales make groups of floats MX. Others follow from the model or the strategy.
        "scale_dtype": scales if scales == "uint8" else None,
    }
