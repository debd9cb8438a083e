"""Brings what transformers saves into the published spelling, which alone mlx-vlm reads."""

from typing import Any

from streamq.errors import InputError
from streamq.models.config import is_by_layer_type, layer_count, per_layer
from streamq.models.family import FamilyLogic, ModelConfig, View, bad_setting

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
# The published configs name each kind of attention by its usual rate of compression.
_RATIOS = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}


class Logic(FamilyLogic):
    def respell(self, values: dict[str, Any], path: str) -> None:
        values["compress_ratios"] = _ratios(values, path)
        values["num_hash_layers"] = _hash_layers(values, path)
        rates = values.get("compress_rates") or {_SPARSE: 4, _HEAVY: 128}
        if not isinstance(rates, dict):
            raise bad_setting(path, "compress_rates", rates, "an object")
        values["compress_rates"] = {
            kind: values.get(older) or rates.get(kind, _RATIOS[kind])
            for kind, older in ((_SPARSE, "compress_rate_csa"), (_HEAVY, "compress_rate_hca"))
        }
        _spell_rope(values, path)
        for key in ("layer_types", "mlp_layer_types"):
            values.pop(key, None)

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        if layer is None:
            return {}
        values, count = config.values, config.count
        ratio = values["compress_ratios"][layer]
        outputs = count("num_attention_heads") * count("head_dim")
        return {
            "hashed": layer < values["num_hash_layers"],
            "compressed": ratio != 0,
            "indexed": ratio == 4,
            "compress_rate": values["compress_rates"][_SPARSE if ratio == 4 else _HEAVY],
            "windows": 2 if ratio == 4 else 1,  # Those of sparse attention overlap.
            "group_width": outputs // count("o_groups"),
            "hc_mixes": (2 + count("hc_mult")) * count("hc_mult"),
        }

    def view(self, name: str, config: ModelConfig) -> View:
        count = config.count
        return View((count("o_groups") * count("o_lora_rank"), count("group_width")))

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if not key.startswith("vision_")}

    def check_jang(self, config: ModelConfig) -> None:
        raise InputError(
            f"{config.path}: JANG's loader cannot run deepseek_v4 from a plain JANG folder, "
            "since it builds mxfp modules whatever the config says. Use --to mlx, which also "
            "takes JANG's profiles."
        )


def _ratios(values: dict[str, Any], path: str) -> list[int]:
    if kinds := per_layer(values, path, "layer_types", _RATIOS):
        return [_RATIOS[kind] for kind in kinds]
    # The default is that of transformers: mlx-vlm has another.
    usual = [4 if n > 1 and n % 2 else 128 for n in range(layer_count(values, path))]
    return per_layer(values, path, "compress_ratios", _RATIOS.values()) or usual


def _hash_layers(values: dict[str, Any], path: str) -> int:
    if kinds := per_layer(values, path, "mlp_layer_types", ("hash_moe", "moe")):
        if kinds != sorted(kinds):
            raise bad_setting(path, "mlp_layer_types", kinds, "hash_moe layers first, then moe")
        return kinds.count("hash_moe")
    count = 3 if values.get("num_hash_layers") is None else values["num_hash_layers"]
    if type(count) is not int or count < 0:
        raise bad_setting(path, "num_hash_layers", count, "a whole number")
    return count


def _spell_rope(values: dict[str, Any], path: str) -> None:
    folded = values.get("rope_parameters")
    if is_by_layer_type(folded):
        main, compress = folded.get("main"), folded.get("compress")
        if not (isinstance(main, dict) and isinstance(compress, dict)) or (
            main.get("rope_type", "default") != "default"
        ):
            raise bad_setting(path, "rope_parameters", folded, "an unscaled main, and a compress")
        del values["rope_parameters"]
        own = values["rope_scaling"] = dict(compress)
        values["rope_theta"] = main.get("rope_theta", values.get("rope_theta"))
        for inner, outer in (("rope_theta", "compress_rope_theta"), ("partial_rotary_factor",) * 2):
            values[outer] = own.pop(inner, values.get(outer))
    scaling = values.get("rope_scaling")
    if isinstance(scaling, dict) and scaling.get("attention_factor") == 1:
        # It restates the model's own rule, so mlx-vlm departs from nothing by ignoring it.
        values["rope_scaling"] = {k: v for k, v in scaling.items() if k != "attention_factor"}
    share, width = values.pop("partial_rotary_factor", None), values.get("head_dim") or 512
    if share is not None or values.get("qk_rope_head_dim") is None:
        share = 0.125 if share is None else share
        if type(share) not in (int, float) or not 0 < share <= 1:
            raise bad_setting(path, "partial_rotary_factor", share, "a number above 0, up to 1")
        if type(width) is not int:
            raise bad_setting(path, "head_dim", width, "a positive whole number")
        values["qk_rope_head_dim"] = int(width * share)
