import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from streamq.families.parts.linear_attention import LinearAttention, wrapped_for_mlx
from streamq.models.config import FULL
from streamq.models.family import ModelConfig, View, WeightSpec, bad_setting
from streamq.models.roles import Role

_TABLE = "model.layers.{layer}.ple.ple_embedding.ngram_embedding"
# They bound the search for primes, and the list of shards.
_LIMITS = {
    "ngram_vocab_size_base": 2**31,
    "ngram_size": 16,
    "heads_per_ngram": 64,
    "split_ngram_parts": 4096,
}


class Logic(LinearAttention):
    def respell(self, values: dict[str, Any], path: str) -> None:
        if isinstance(kinds := values.get("layer_types"), list):
            values["layer_types"] = [FULL if own == "indexed_attention" else own for own in kinds]
        super().respell(values, path)
        values["ple_embed_dim"] = values.get("ple_embed_dim") or values.get("hidden_size")
        values["output_gate_type"] = values.get("output_gate_type") or "silu"

    def derived(self, config: ModelConfig, layer: int | None) -> dict[str, Any]:
        derived = super().derived(config, layer)
        derived["index_heads"] = config.count("indexer_n_heads") + 1
        if layer is None or layer + 1 not in (layers := config.values["ple_layer_ids"]):
            return derived
        heads = (_bounded(config, "ngram_size") - 1) * _bounded(config, "heads_per_ngram")
        if not heads or config.count("ple_embed_dim") % heads:
            raise bad_setting(
                config.path, "ngram_size", config.count("ngram_size"), "one that fits"
            )
        earlier = heads * sum(own in layers for own in range(1, layer + 1))
        sizes = _primes(_bounded(config, "ngram_vocab_size_base"), earlier + heads)[earlier:]
        step = config.count("make_ngram_vocab_size_divisible_by")
        parts = config.count("split_ngram_parts")
        rows, rest = divmod(-(-sum(sizes) // step) * step, parts)
        if rest:
            raise bad_setting(
                config.path, "split_ngram_parts", parts, "a divisor of the table's rows"
            )
        return derived | {
            "has_ngrams": True,
            "ngram_heads": heads,
            "ngram_rows": rows,
            "ngram_width": config.count("ple_embed_dim") // heads,
        }

    def numbered_weights(self, config: ModelConfig) -> Mapping[str, WeightSpec]:
        return _shards(_bounded(config, "split_ngram_parts"))

    def view(self, name: str, config: ModelConfig) -> View:
        if name != "ngram_conv":
            return super().view(name, config)
        channels = config.count("hc_count") * config.count("hidden_size")
        return View((channels, 1, config.count("ple_conv_kernel_size")))

    def mlx_config(self, values: dict[str, Any]) -> dict[str, Any]:
        wrapper = wrapped_for_mlx("qwen4_exp", values)
        # On text alone, the sections make no difference, but mlx-vlm needs them.
        wrapper["text_config"]["rope_parameters"].setdefault("mrope_section", [11, 11, 10])
        return wrapper


def _bounded(config: ModelConfig, key: str) -> int:
    if (count := config.count(key)) > _LIMITS[key]:
        raise bad_setting(config.path, key, count, f"at most {_LIMITS[key]:,}")
    return count


@functools.cache
def _primes(least: int, count: int) -> list[int]:
    """Each head of n-grams has a prime number of rows."""
    found = (n for n in itertools.count(max(2, least)) if all(n % d for d in _divisors_to_try(n)))
    return list(itertools.islice(found, count))


def _divisors_to_try(number: int) -> range:
    return range(2, math.isqrt(number) + 1)


@functools.cache
def _shards(count: int) -> dict[str, WeightSpec]:
    return {
        f"ngram_table {number}": WeightSpec(
            Role.LINEAR,
            (f"{_TABLE}.shard_{number}.weight",),
            ("ngram_rows", "ngram_width"),
            only_if="has_ngrams",
            mlx_module=f"{_TABLE}.shards.{number}",
        )
        for number in range(count)
    }


def end_of_text(config: ModelConfig) -> int:
    """The token at which n-grams begin anew."""
    given = config.values.get("eos_token_id")
    token = given[0] if isinstance(given, list) and given else given
    if type(token) is not int or not 0 <= token < config.count("vocab_size"):
        raise bad_setting(config.path, "eos_token_id", given, "the number of a token")
    return token
