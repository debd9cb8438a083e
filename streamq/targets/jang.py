"""An MLX folder with a jang_config.json, in JANG's format 2.0."""

import json
import math
from collections.abc import Sequence
from typing import Any

from streamq.checkpoints.side_files import JANG_CONFIG
from streamq.codecs.affine import Affine
from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.errors import InputError, bulleted
from streamq.families.quirks import SHIFTED_MARK, jang_shifts_norms
from streamq.models.roles import Role
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.dialects import jang_config
from streamq.recipes.presets import jang_profiles
from streamq.sizes import GiB
from streamq.targets.config_file import has_prediction_layers
from streamq.targets.mlx import MlxTarget, commonest_codec, config_of, module_of
from streamq.targets.target import Decision, Files, Request

_STATE_TENSORS = (".A_log", ".D", ".dt_bias", ".conv1d.weight", ".conv1d.bias")
_OTHER_MODALITIES = ("vision", "audio", "video")


class JangTarget(MlxTarget):
    name = "jang"
    runtimes = ()
    keeps_towers = False

    def arrange(self, model: Model) -> list[TargetTensor]:
        config = config_of(model)
        config.family.logic.check_jang(config)
        return super().arrange(model)

    def holds(self, codec: Codec) -> bool:
        return codec == COPY or isinstance(codec, Affine)

    def files(self, model: Model, decisions: Sequence[Decision], request: Request) -> Files:
        _refuse_misread(decisions)
        files = super().files(model, decisions, request)
        text = json.dumps(_jang_config(model, decisions, files, request), indent=2) + "\n"
        return files.with_extra(JANG_CONFIG, text.encode())

    def config_values(self, model: Model, decisions: Sequence[Decision]) -> dict[str, Any]:
        config = super().config_values(model, decisions)
        if jang_shifts_norms(config) or any(weight.spec.add for weight in model.weights):
            config[SHIFTED_MARK] = True  # Or JANG's loader adds the one again.
        return config


def _refuse_misread(decisions: Sequence[Decision]) -> None:
    """JANG's loader guesses, and takes no offence when it guesses wrong."""
    problems = []
    for decision in decisions:
        tensor, codec = decision.tensor, decision.codec
        if tensor.stacked and not tensor.refusal and codec == COPY:
            problems.append(f"{tensor.name} is unquantized, and it takes all experts for quantized")
        elif tensor.role is Role.ROUTER and codec != COPY and codec.block != 64:
            problems.append(f"{tensor.name} is {codec.name}, and it reads routers in groups of 64")
    if not problems and commonest_codec(decisions) is None:
        problems.append("nothing is quantized")
    if problems:
        raise InputError(
            f"JANG's loader would misread this plan:{bulleted(problems, 5)}"
            "Change the recipe, or use --to mlx."
        )


def _jang_config(
    model: Model, decisions: Sequence[Decision], files: Files, request: Request
) -> dict[str, Any]:
    config = config_of(model)
    size = sum(file.size for file in files.weights)
    weights = sum(math.prod(decision.tensor.shape) for decision in decisions)
    roles = {decision.tensor.role for decision in decisions}
    has_prediction = has_prediction_layers(model)
    predictors = (config.values.get("num_nextn_predict_layers") or 1) if has_prediction else 0
    prediction = {"bundle_has_mtp": has_prediction, "mtp_layers": predictors}
    sections = jang_config.runtime_sections(model.checkpoint.jang_config or {})
    for recipe in request.recipes:
        if recipe.dialect == jang_config.DIALECT and not jang_config.other_family(recipe, config):
            sections |= recipe.sections
    if not has_prediction:
        sections.pop("mtp", None)
    if "capabilities" in sections:
        sections["capabilities"] = _text_only(sections["capabilities"])
    return {
        **sections,
        "format": "jang",
        "format_version": "2.0",
        "quantization": _quantization(decisions, files, request),
        # A folder's name would make the output depend on where the source lies.
        "source_model": {
            "name": config.family.name,
            "dtype": config.values.get("torch_dtype"),
            "parameters": f"{weights / 1e9:.1f}B",
        },
        "architecture": {
            "has_vision": False,
            "has_ssm": Role.MIXER_IN in roles,
            "has_moe": Role.EXPERT_DOWN in roles,
        },
        "runtime": {
            "total_weight_bytes": size,
            "total_weight_gb": round(size / GiB, 2),
            **prediction,
            **({"mtp_mode": "preserved_enabled"} if has_prediction else {}),
        },
        **prediction,
    }


def _text_only(capabilities: dict[str, Any]) -> dict[str, Any]:
    """Only the text model is converted, whatever the given config's model could do."""
    truth: dict[str, Any] = {f"has_{name}": False for name in _OTHER_MODALITIES}
    truth |= {
        "modality": "text",
        "modalities": {"text": True} | dict.fromkeys(_OTHER_MODALITIES, False),
    }
    return {key: truth.get(key, value) for key, value in capabilities.items()}


def _quantization(decisions: Sequence[Decision], files: Files, request: Request) -> dict[str, Any]:
    entries, weights, bits = {}, 0, 0
    for decision, parts in zip(decisions, files.parts, strict=True):
        tensor, codec = decision.tensor, decision.codec
        if not isinstance(codec, Affine):
            continue
        weights += math.prod(tensor.shape)
        bits += math.prod(tensor.shape) * codec.bits
        named = list(zip(("weight", "scales", "biases"), parts, strict=True))
        entries[module_of(tensor.name)] = {
            # Of a stack, JANG names one expert: mostly the one that sorts last.
            "source_tensor": max(weight.stored.name for weight in tensor.weights),
            "bits": codec.bits,
            "group_size": codec.block,
            **{f"{kind}_key": part.name for kind, part in named},
            **{f"{kind}_shape": part.shape for kind, part in named},
        }
    presets = [r.preset for r in request.recipes if r.preset]
    preset = presets[-1] if presets and presets[-1].name in jang_profiles.DESCRIPTIONS else None
    passed = sum(decision.tensor.name.endswith(_STATE_TENSORS) for decision in decisions)
    usual = commonest_codec(decisions)
    assert usual
    return {
        "method": "streamq",
        "profile": preset and preset.name,
        "target_bits": float(preset.name[-2]) if preset else round(bits / weights, 2),
        "actual_bits": round(bits / weights, 2),
        "block_size": usual.block,
        "quantization_method": request.method,
        "bit_widths_used": sorted({d.codec.bits for d in decisions if isinstance(d.codec, Affine)}),
        "passthrough_bit_widths_used": [16] if passed else [],
        "passthrough_tensor_count": passed,
        "quantization_scheme": "asymmetric",
        "quantization_backend": "streamq",
        "hadamard_rotation": False,
        "mlp_asymmetry_floor": bool(preset and preset.expert_floors),
        "tensor_quantization_manifest_schema": 1,
        "tensor_quantization_manifest_count": len(entries),
        "tensor_quantization_manifest": entries,
    }
