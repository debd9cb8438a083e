"""What a config becomes in GGUF: llama.cpp's keys, and its table of divisors for the rope."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from streamq.containers.gguf_values import Value, boolean, f32, i32s, string, u32
from streamq.errors import InputError
from streamq.models.config import rope_kind, text_model
from streamq.models.family import ModelConfig, bad_setting
from streamq.models.rope import SHARE, USUAL_BETAS, Rope, read_rope, rope_doubts

_LARGEST_COUNT = 2**31 - 1
_LARGEST_REAL = 1e30  # Well inside float32.
DIVISORS = "rope_freqs.weight"  # Each pair's frequency is divided by its entry.
MAGNITUDE = "rope.scaling.attn_factor"


@dataclass
class Hyperparameters:
    """Collects the keys, and checks each number on the way."""

    config: ModelConfig
    architecture: str
    blocks: int  # The layers, with those for prediction.
    reads_yarn_betas: bool = False
    keys: dict[str, Value] = field(default_factory=dict)  # Without the architecture's name.
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def put_real(self, key: str, value: float) -> None:
        if not abs(value) <= _LARGEST_REAL:
            raise self.refusal(f"{key} = {value}")
        self.keys[key] = f32(value)

    def put_count(self, key: str, count: int) -> None:
        self.put_by_layer(key, [count])

    def put_by_layer(self, key: str, counts: Sequence[int]) -> None:
        if max(counts) > _LARGEST_COUNT:
            raise self.refusal(f"{key} = {max(counts)}")
        self.keys[key] = u32(counts[0]) if len(set(counts)) == 1 else i32s(counts)

    def note_ignored(self, setting: str, effect: str) -> None:
        name = self.config.family.name
        self.warnings.append(f"llama.cpp ignores {setting} for {name}, so {effect}.")

    def refusal(self, setting: str) -> InputError:
        return InputError(
            f"{self.config.path}: llama.cpp cannot run {self.config.family.name} with {setting}. "
            "Choose another target with --to."
        )


def describe_rope(hparams: Hyperparameters, supported: Sequence[str], is_partial: bool) -> None:
    """The architectures that take llama3 are those that read a table of divisors."""
    config = hparams.config
    scaling = config.values["rope_scaling"] or {}
    if (kind := rope_kind(scaling)) not in ("default", *supported):
        raise hparams.refusal(f"rope scaling of type {kind!r:.60}")
    rope = read_rope(config, scaling or config.values.get("rope_parameters") or {})
    if rope.share != 1:
        if not is_partial or rope.channels % 2:
            raise hparams.refusal(f"{SHARE} = {rope.share:g}")
        hparams.put_count("rope.dimension_count", rope.channels)
    hparams.warnings.extend(rope_doubts(config))
    if kind == "dynamic":
        effect = "its results differ from the source's beyond max_position_embeddings"
        hparams.note_ignored("dynamic rope scaling", effect)
    elif kind == "linear":
        hparams.keys["rope.scaling.type"] = string("linear")
        hparams.put_real("rope.scaling.factor", rope.factor)
    elif kind == "llama3":
        _tabulate(hparams, rope)
    elif yarn := yarn_of(hparams):
        is_usual = yarn.truncate and (yarn.beta_fast, yarn.beta_slow) == (*USUAL_BETAS.values(),)
        if is_usual or "llama3" not in supported or config.is_literal:
            _describe_yarn(hparams, yarn)
        else:
            _tabulate(hparams, yarn)


def yarn_of(hparams: Hyperparameters) -> Rope | None:
    rope = read_rope(hparams.config, hparams.config.values["rope_scaling"] or {})
    if rope.kind != "yarn" or rope.factor == rope.magnitude == 1:
        return None
    if rope.factor <= 1:
        raise hparams.refusal(f"a YaRN factor of {rope.factor:g}")
    return rope


def _describe_yarn(hparams: Hyperparameters, yarn: Rope) -> None:
    hparams.keys["rope.scaling.type"] = string("yarn")
    hparams.put_real("rope.scaling.factor", yarn.factor)
    hparams.put_count("rope.scaling.original_context_length", int(yarn.original))
    # llama.cpp reads yarn_attn_factor for none of these families, but multiplies by this.
    if yarn.magnitude != yarn.gain():
        hparams.put_real(MAGNITUDE, yarn.magnitude / yarn.gain())
    for key, usual in USUAL_BETAS.items():
        value = getattr(yarn, key)
        if key in hparams.config.values["rope_scaling"]:
            hparams.put_real(f"rope.scaling.yarn_{key}", value)
        if value != usual and not hparams.reads_yarn_betas:
            flag = f"--yarn-{key.replace('_', '-')} {value:g}"
            effect = f"its results can differ from the source's unless you run it with {flag}"
            hparams.note_ignored(f"{key} in the rope scaling", effect)
    if not yarn.truncate:
        effect = "its results can differ from the source's"
        hparams.note_ignored("truncate = false in the rope scaling", effect)


def _tabulate(hparams: Hyperparameters, rope: Rope) -> None:
    hparams.computed[DIVISORS] = rope.divisors().astype(np.float32)
    if rope.magnitude != 1:
        hparams.put_real(MAGNITUDE, rope.magnitude)


def describe_sections(hparams: Hyperparameters, usual: Sequence[int]) -> None:
    """How the rope's pairs are shared among time, height and width."""
    given = text_model(hparams.config.whole)
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    sections = rope.get("mrope_section", list(usual))
    if not isinstance(sections, list) or len(sections) not in (3, 4):
        raise bad_setting(hparams.config.path, "mrope_section", sections, "three whole numbers")
    if not all(type(each) is int and 0 <= each < _LARGEST_COUNT for each in sections):
        raise bad_setting(hparams.config.path, "mrope_section", sections, "three whole numbers")
    hparams.keys["rope.dimension_sections"] = i32s([*sections, 0][:4])


def describe_sigmoid_routing(hparams: Hyperparameters) -> None:
    config = hparams.config
    if not config.values["n_shared_experts"]:
        raise hparams.refusal("no shared experts")
    hparams.put_count("expert_shared_count", config.count("n_shared_experts"))
    hparams.put_count("leading_dense_block_count", config.count_or_zero("first_k_dense_replace"))
    describe_groups(hparams)


def describe_groups(hparams: Hyperparameters) -> None:
    config = hparams.config
    hparams.keys["expert_weights_norm"] = boolean(config.values["norm_topk_prob"])
    groups, used = config.count("n_group"), config.count("topk_group")
    if used >= groups:  # llama.cpp aborts on a choice of every group, which is no choice.
        groups = used = 1
    hparams.put_count("expert_group_count", groups)
    hparams.put_count("expert_group_used_count", used)
