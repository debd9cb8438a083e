"""llama-quantize's presets: a base type, and more bits for the tensors that matter most."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from streamq.codecs import CODECS
from streamq.codecs.codec import Codec
from streamq.codecs.ggml import GGML_CODECS, GgmlCodec
from streamq.codecs.ggml.codebooks import CODEBOOKS
from streamq.errors import InputError
from streamq.models.gguf_model import GgufModel, layer_of
from streamq.models.weights import Model, TargetTensor
from streamq.recipes.recipe import Choice, Preset

TARGET = "gguf"


class _Kind(NamedTuple):
    base: str
    file_type: int


_KINDS = {
    "IQ1_S": _Kind("IQ1_S", 24),
    "IQ1_M": _Kind("IQ1_M", 31),
    "IQ2_XXS": _Kind("IQ2_XXS", 19),
    "IQ2_XS": _Kind("IQ2_XS", 20),
    "IQ2_S": _Kind("IQ2_XS", 28),
    "IQ2_M": _Kind("IQ2_S", 29),
    "Q2_K": _Kind("Q2_K", 10),
    "Q2_K_S": _Kind("Q2_K", 21),
    "IQ3_XXS": _Kind("IQ3_XXS", 23),
    "IQ3_S": _Kind("IQ3_S", 26),
    "IQ3_XS": _Kind("IQ3_S", 22),
    "IQ3_M": _Kind("IQ3_S", 27),
    "Q3_K_M": _Kind("Q3_K", 12),
    "Q3_K_S": _Kind("Q3_K", 11),
    "Q3_K_L": _Kind("Q3_K", 13),
    "IQ4_XS": _Kind("IQ4_XS", 30),
    "IQ4_NL": _Kind("IQ4_NL", 25),
    "Q4_0": _Kind("Q4_0", 2),
    "Q4_1": _Kind("Q4_1", 3),
    "Q4_K_M": _Kind("Q4_K", 15),
    "Q4_K_S": _Kind("Q4_K", 14),
    "MXFP4_MOE": _Kind("MXFP4", 38),
    "Q5_0": _Kind("Q5_0", 8),
    "Q5_1": _Kind("Q5_1", 9),
    "Q5_K_M": _Kind("Q5_K", 17),
    "Q5_K_S": _Kind("Q5_K", 16),
    "Q6_K": _Kind("Q6_K", 18),
    "Q8_0": _Kind("Q8_0", 7),
    "F16": _Kind("F16", 1),
    "BF16": _Kind("BF16", 32),
    "F32": _Kind("F32", 0),
}
_COPIED_FILE_TYPES = {"TQ1_0": 36, "TQ2_0": 37, "NVFP4": 39, "Q1_0": 40, "Q2_0": 41, "F8_E4M3": 42}
DESCRIPTIONS = {name: f"llama.cpp: mostly {kind.base}" for name, kind in _KINDS.items()}
# Publishers' names for a preset with its embedding and its output in Q8_0.
LARGE_ENDS = {
    "Q2_K_L": "Q2_K",
    "Q3_K_XL": "Q3_K_L",
    "Q4_K_L": "Q4_K_M",
    "Q5_K_L": "Q5_K_M",
    "Q6_K_L": "Q6_K",
}
DESCRIPTIONS |= {n: f"{own}, with embedding and output in Q8_0" for n, own in LARGE_ENDS.items()}
ALIASES = {f"Q{bits}_K": f"Q{bits}_K_M" for bits in (3, 4, 5)}
FOR_BITS = {2: "Q2_K", 3: "Q3_K_M", 4: "Q4_K_M", 5: "Q5_K_M", 6: "Q6_K", 8: "Q8_0"}

_SMALLER_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    **dict.fromkeys(("IQ4_XS", *CODEBOOKS), "IQ4_NL"),
}
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_kv_b.weight")
_IQ1, _UPPER_IQ2 = ("IQ1_S", "IQ1_M"), ("IQ2_S", "IQ2_M")
_UNDER_3_BITS = (*_IQ1, "IQ2_XXS", "IQ2_XS", *_UPPER_IQ2)
_IQ3 = ("IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M")
_IQ4 = ("IQ4_NL", "IQ4_XS")
# llama-quantize goes by a file's architecture, which for a GGUF source may be one of no family.
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}
_ALWAYS_Q8_0 = {
    "glm5-next": r"attn_q_[ab]|nextn\.eh_proj",
    "muse-spark": r"ffn_latent|attn_gate\.weight",
}
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_EXPERTS = re.compile(r"_(ch)?exps\.")


def smaller_block_types(codec: Codec) -> tuple[Codec, ...]:
    """What llama.cpp tries, in order, for rows that the codec's blocks do not divide."""
    own = codec.type_name if isinstance(codec, GgmlCodec) else ""
    return tuple(GGML_CODECS[name] for name in (_SMALLER_BLOCKS.get(own), "F16") if name)


def file_type(preset: str | None, commonest_type: str) -> int:
    if (preset := LARGE_ENDS.get(preset or "", preset)) in _KINDS:
        return _KINDS[preset].file_type
    own = (kind.file_type for kind in _KINDS.values() if kind.base == commonest_type)
    return next(own, _COPIED_FILE_TYPES.get(commonest_type, 0))


def choose(preset: Preset, model: Model, tensors: Sequence[TargetTensor]) -> list[Choice]:
    if not isinstance(model, GgufModel):
        raise InputError(f"{preset.name} is a preset for GGUF. Use --to gguf, or another recipe.")
    if usual := LARGE_ENDS.get(preset.name):
        choices = choose(replace(preset, name=usual), model, tensors)
        wide = Choice(GGML_CODECS["Q8_0"], f"{preset.name}: the embedding or the output")
        ends = (*_EMBEDDINGS, "output.weight")
        return [wide if t.name in ends else own for t, own in zip(tensors, choices, strict=True)]
    base = _KINDS[preset.name].base
    if preset.pure or GGML_CODECS[base].block == 1:
        return [Choice(GGML_CODECS[base], f"{preset.name}, pure" if preset.pure else base)] * len(
            tensors
        )
    names = [tensor.name for tensor in tensors if not tensor.refusal]
    mix = _Mix(preset, base, model, names)
    return [mix.choice(tensor) for tensor in tensors]


def _gets_more(index: int, count: int) -> bool:
    return not count // 8 <= index < 7 * count // 8 or (index - count // 8) % 3 == 2


@dataclass
class _Mix:
    preset: Preset
    base: str
    model: GgufModel
    names: list[str]

    def __post_init__(self) -> None:
        model, self.name = self.model, self.preset.name
        self.layers, self.experts = model.count("block_count"), model.count("expert_count")
        predictors = model.count("nextn_predict_layers")
        self.main_layers = self.layers - predictors if predictors else math.inf
        heads = model.count("attention.head_count")
        self.queries_per_key = heads // (model.count("attention.head_count_kv") or heads or 1)
        self.is_falcon = model.architecture == "falcon"
        self.output = "output.weight" if "output.weight" in self.names else "token_embd.weight"
        # llama.cpp counts these tensors, not the layers, some of which may have none.
        outside = 0 if model.as_build_9222 else -1  # Where tensors of no layer come in its order.
        ordered = sorted(
            self.names, key=lambda name: (outside if (n := layer_of(name)) is None else n, name)
        )
        values = _VALUES if model.as_build_9222 else (*_VALUES, "attn_qkv_gate.weight")
        self.values = {n: i for i, n in enumerate(n for n in ordered if n.endswith(values))}
        self.downs, self.gates, self.ups = (
            {name: index for index, name in enumerate(name for name in ordered if part in name)}
            for part in ("ffn_down", "ffn_gate", "ffn_up")
        )

    def choice(self, tensor: TargetTensor) -> Choice:
        kind, what = self._type_of(tensor)
        codec = GGML_CODECS[kind or self.base]
        if codec.needs_importance and (layer_of(tensor.name) or 0) >= self.main_layers:
            return Choice(
                GGML_CODECS["IQ3_S"], f"{self.name}: prediction layers have no importance"
            )
        if tensor.source_codec in (CODECS["mxfp4"], GGML_CODECS["MXFP4"]):
            fitting = (
                c for c in (codec, *smaller_block_types(codec)) if not tensor.shape[-1] % c.block
            )
            if _bytes_per_weight(next(fitting)) >= _bytes_per_weight(GGML_CODECS["MXFP4"]):
                return Choice(GGML_CODECS["MXFP4"], f"{self.name} would be no smaller")
        return Choice(codec, f"{self.name}: {what if kind else 'the base type'}")

    def _type_of(self, tensor: TargetTensor) -> tuple[str | None, str]:
        name = tensor.name
        is_embedding = "token_embd" in name if self.model.as_build_9222 else name in _EMBEDDINGS
        if name == self.output or (self.output != "output.weight" and is_embedding):
            misfit = self.is_falcon or tensor.shape[-1] % GGML_CODECS[self.base].block
            usual = "Q5_K" if self.name in (*_UNDER_3_BITS, "IQ3_XXS") else "Q6_K"
            return "Q8_0" if misfit or self.base in ("Q8_0", "MXFP4") else usual, "the output"
        if self.base == "MXFP4" and self.model.as_build_9222:
            return None if math.prod(tensor.shape[:-2]) > 1 else "Q8_0", "not a stack of matrices"
        if self.base == "MXFP4":
            return None if _EXPERTS.search(name) else "Q8_0", "not a stack of experts"
        sensitive = _ALWAYS_Q8_0.get(self.model.architecture)
        if sensitive and not self.model.as_build_9222 and re.search(sensitive, name):
            return "Q8_0", "small, and sensitive in this architecture"
        if is_embedding:
            wider = dict.fromkeys((*_UPPER_IQ2, "IQ3_XXS"), "IQ3_S")
            return (dict.fromkeys(_UNDER_3_BITS, "Q2_K") | wider).get(self.name), "the embedding"
        if self.name in _UNDER_3_BITS:
            return self._under_3_bits(name), "it matters more than the rest"
        if name in self.values:
            return self._values(self.values[name]), "attention's values"
        if name.endswith("attn_k.weight") and self.experts == 8:
            return "Q8_0", "the keys of a model of 8 experts"
        if name.endswith(("attn_k.weight", "attn_q.weight")):
            return {"IQ3_XS": "IQ3_XXS", "IQ3_XXS": "IQ2_S"}.get(self.name), "queries and keys"
        if name.endswith("attn_output.weight"):
            return self._attention_output(), "attention's output"
        if name in self.downs:
            layer = layer_of(name) if self.experts > 1 else self.downs[name]
            return self._down(layer or 0), "a down projection"
        if self.name == "IQ3_XS" and name in (order := self.gates | self.ups):
            layer = (layer_of(name) or 0) if self.experts > 1 else order[name]
            is_middle = self.layers // 8 <= layer < 7 * self.layers // 8
            return "IQ3_XXS" if is_middle else None, "a gate or up projection in the middle"
        return None, ""

    def _under_3_bits(self, name: str) -> str | None:
        more = "IQ3_S" if self.name in _UPPER_IQ2 else "Q2_K"
        if name in self.values:
            return "Q4_K" if max(self.queries_per_key, self.experts) >= 4 else more
        if name in self.downs:  # Here it counts tensors even in a mixture.
            return more if self.downs[name] < self.layers // 8 else None
        if name.endswith("attn_k.weight"):
            return "Q4_K" if self.experts == 8 else None
        if not name.endswith("attn_output.weight"):
            return None
        usual = dict.fromkeys(_IQ1, "IQ2_XXS") | dict.fromkeys(_UPPER_IQ2, "IQ3_S")
        return "Q5_K" if self.experts == 8 else usual.get(self.name)

    def _values(self, index: int) -> str | None:
        if self.experts == 8:
            return "Q8_0"
        is_grouped, more = self.queries_per_key >= 4, _gets_more(index, len(self.values))
        kind = {
            "Q2_K": "Q4_K" if is_grouped else "Q3_K",
            **dict.fromkeys(("Q2_K_S", *_IQ3), "Q4_K" if is_grouped else None),
            "IQ3_M": "Q4_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if index < 4 else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if more else None),
            **dict.fromkeys(_IQ4, "Q5_K" if is_grouped else None),
        }.get(self.name)
        architecture = self.model.architecture
        is_65b = architecture == "llama" and self.queries_per_key == 1
        is_70b = _LAYERS_OF_70B.get(architecture) == self.layers and not is_65b
        return "Q5_K" if is_70b and (kind or self.base) in ("Q3_K", "Q4_K") else kind

    def _attention_output(self) -> str | None:
        if self.is_falcon:
            return "Q4_K" if self.name == "Q3_K_L" else None
        if self.experts == 8:
            raised = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", *_IQ3, *_IQ4)
            return "Q5_K" if self.name in raised else None
        kinds = {"Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ3_M": "Q4_K", "Q3_K_M": "Q4_K"}
        return (kinds | {"Q3_K_L": "Q5_K"}).get(self.name)

    def _down(self, layer: int) -> str | None:
        more, weighted = _gets_more(layer, self.layers), self.preset.with_importance
        first_eighth, first_sixteenth = layer < self.layers // 8, layer < self.layers // 16
        kinds = {
            "Q2_K": "Q3_K",
            "Q2_K_S": "Q4_K" if first_eighth else None,
            "IQ3_M": "Q4_K" if first_eighth or (self.experts == 8 and more) else None,
            "Q3_K_M": "Q5_K" if first_sixteenth else "Q4_K",
            "Q3_K_L": "Q5_K",
            "Q4_K_S": "Q5_K" if first_eighth else None,
            **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if more else None),
            **dict.fromkeys(_IQ4, "Q5_K" if first_eighth and not weighted else None),
            "Q4_0": "Q4_1" if first_eighth and weighted else None,
            "Q5_0": "Q5_1" if first_eighth and weighted else None,
        }
        if self.is_falcon:
            kinds |= {
                "Q3_K_M": "Q5_K" if first_sixteenth else "Q4_K" if more else None,
                "Q3_K_L": "Q4_K",
                "Q4_K_S": None,
                "Q4_K_M": "Q6_K" if first_sixteenth else "Q5_K" if more else None,
            }
        return kinds.get(self.name)


def _bytes_per_weight(codec: Codec) -> float:
    assert isinstance(codec, GgmlCodec)
    return codec.block_bytes / codec.block
