"""AutoRound's `quantization_config`, alone or in the whole config.

Whether a key is a name or a regular expression depends on the model, so the rules keep the file's
order, and planning/module_rules.py applies AutoRound's precedence.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from streamq.checkpoints.packings.detection import quantization_block
from streamq.codecs.copy import COPY
from streamq.recipes.patterns import fold
from streamq.recipes.recipe import BadRecipeError, Recipe, Rule

DIALECT = "AutoRound"
TARGET = "auto-round"
PACKING = "auto_round:llm_compressor"
_PLAIN = re.compile(r"[\w.]+")
_ROOT = re.compile(r"(\w++)\.(?:\w*+\.)*?\d++\.[\w.]")
_UNTOUCHED = 16
# Each of these changes what is stored, or which layers are meant.
_NOT_WRITTEN = (
    "rotation_config",
    "spinquant_config",
    "static_kv_dtype",
    "static_attention_dtype",
    "super_bits",
    "super_group_size",
    "quant_block_list",
    "modules_in_block_to_quantize",
    "modules_to_not_convert",
    "dynamic",
)


class _Scheme(msgspec.Struct):
    """With the values that AutoRound's loader assumes."""

    bits: int = 4
    data_type: str = "int"
    group_size: int = 128
    sym: bool = True
    act_bits: int | None = None
    act_data_type: str | None = None
    act_group_size: int | None = None
    act_sym: bool | None = None
    act_dynamic: bool | None = None


class _AutoRoundConfig(msgspec.Struct):
    packing_format: str = PACKING
    iters: int | None = None
    enable_quanted_input: bool | None = None
    block_name_to_quantize: str | list[str | list[str]] | None = None
    to_quant_block_names: str | list[str | list[str]] | None = None
    extra_config: dict[str, dict[str, Any]] | None = None


def recognizes(content: dict[str, Any]) -> bool:
    method = (quantization_block(content) or content).get("quant_method")
    return "auto-round" in str(method).lower().replace("_", "-")


def read(content: dict[str, Any]) -> Recipe:
    block = quantization_block(content) or content
    config = msgspec.convert(block, _AutoRoundConfig)
    if config.packing_format.lower() != PACKING:
        raise BadRecipeError(
            f"streamq does not write packing_format {config.packing_format!r:.60}, only {PACKING}. "
            "For integers, use --recipe W4A16 or W8A16"
        )
    default = _codec(block)
    inherited = {key: block[key] for key in _Scheme.__struct_fields__ if key in block}
    entries = []
    for key, own in (config.extra_config or {}).items():
        try:
            if own:
                entries.append((key, _codec(inherited | own)))
        except BadRecipeError as error:
            raise BadRecipeError(f"{key:.200}: {error}") from None
        except msgspec.ValidationError as error:
            raise BadRecipeError(f"{key:.200}: {error}. Mend that entry") from None
    rules = list(_rules(entries))
    # An empty entry shields the layer that it names from every regex, and is no regex itself.
    if empty := [k for k, v in (config.extra_config or {}).items() if _is_name(k) and not v]:
        rules.append(Rule(default, tensors=fold(empty), exact_only=True))
    return Recipe(
        DIALECT,
        tuple(rules),
        default=default,
        target=TARGET,
        methods=(f"tuning (iters: {config.iters})",) if config.iters else (),
        blocks=_blocks(config.block_name_to_quantize or config.to_quant_block_names or []),
        iters=config.iters,
        quantized_inputs=config.enable_quanted_input,
    )


def _blocks(given: str | list[str | list[str]]) -> tuple[str, ...]:
    if isinstance(given, str):
        return tuple(given.split(","))
    return tuple(name for each in given for name in ([each] if isinstance(each, str) else each))


def _codec(values: dict[str, Any]) -> str:
    if unwritten := next((key for key in _NOT_WRITTEN if values.get(key)), None):
        raise BadRecipeError(f"streamq does not follow {unwritten}. Remove it")
    scheme = msgspec.convert(values, _Scheme)
    if scheme.bits >= _UNTOUCHED:
        return COPY.name
    allowed: dict[str, tuple[object, ...]] = {
        "data_type": _types(scheme.bits),
        "bits": (4, 8),
        "group_size": (32,),
        "sym": (True,),
    }
    inputs = scheme.act_bits if scheme.act_bits is not None else _UNTOUCHED
    if inputs < _UNTOUCHED:
        allowed |= {
            "act_bits": (4, 8),
            "act_data_type": (*_types(inputs), None),
            "act_group_size": (32, None),
            "act_sym": (True, None),
            "act_dynamic": (True, None),
        }
    for key, choices in allowed.items():
        value = getattr(scheme, key)
        if (value.lower() if isinstance(value, str) else value) not in choices:
            raise BadRecipeError(
                f"streamq does not write {key} {value!r:.40} for AutoRound, only MXFP4 and MXFP8. "
                f"Set it to {choices[0]!r}, or use a compressed-tensors preset such as W4A16"
            )
    return f"ar-mxfp{scheme.bits}" + (f"-a{inputs}" if inputs < _UNTOUCHED else "")


def _types(bits: int) -> tuple[str, ...]:
    return ("mx_fp", f"mx_fp{bits}", "mx_fp4e2m1" if bits == 4 else "mx_fp8e4m3")


def _is_name(key: str) -> bool:
    return bool(_PLAIN.fullmatch(key))


def _root(entry: tuple[str, str]) -> str | None:
    """The first part of a key that looks like the whole name of something in a layer."""
    match = _is_name(entry[0]) and _ROOT.match(entry[0])
    return match[1] if match else None


def _rules(entries: list[tuple[str, str]]) -> Iterator[Rule]:
    for root, group in itertools.groupby(entries, _root):
        run = list(group)
        keys = sorted(key for key, _ in run)
        # Whole names that cannot match the same layer may change places, and then fold.
        if root and not any(b.startswith(a) for a, b in itertools.pairwise(keys)):
            run.sort(key=lambda entry: entry[1])
        for codec, same in itertools.groupby(run, lambda entry: entry[1]):
            own = [key for key, _ in same]
            if names := [key for key in own if _is_name(key)]:
                yield Rule(codec, tensors=fold(names))
            yield from (Rule(codec, regex=k) for k in own if not _is_name(k))
