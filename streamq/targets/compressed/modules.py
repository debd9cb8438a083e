"""Reads any architecture under its own names, as the PyTorch modules that a runtime quantizes."""

import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamq.checkpoints.checkpoint import Checkpoint
from streamq.containers.safetensors_file import StoredTensor
from streamq.errors import InputError
from streamq.families.quirks import has_tied_head, quirks
from streamq.families.recognition import recognize
from streamq.models.config import model_type_of, text_model
from streamq.models.peak_names import input_peak_name
from streamq.models.roles import EXPERT, NUMBERED_NAMES, SPELLED_OUT, Role, module_role, number_in
from streamq.models.weights import BARE_SPECS, Model, TargetTensor, Weight
from streamq.targets.target import SourceOptions

VLLM_VERSION = "vLLM 0.36"
BUILT_PLAIN = f"{VLLM_VERSION} builds it unquantized"
_CONV1D = re.compile(r"\.(c_attn|q_attn|c_fc|c_proj)\.weight$")
_NOTABLE_SHARE = 0.05
_OBSTACLES = {
    Role.EMBEDDING: "an embedding, not a linear layer",
    Role.ROUTER: "runtimes keep routers unquantized",
    Role.NORM: "not a linear layer",
    Role.BIAS: "not a linear layer",
    Role.PARAMETER: "not a linear layer",
}
_STACK = re.compile(
    r"(.*)\.(?:experts\.(gate_up_proj|gate_proj|up_proj|down_proj)(_blocks|_bias|\.weight)?"
    r"|(input_linear|output_linear)\.weight|(?<=\.moe\.)(gate_proj|up_proj|down_proj)\.weight)"
)
_OTHER_NAMES = {"input_linear": "gate_up_proj", "output_linear": "down_proj"}

_role = functools.lru_cache(64)(module_role)  # Asked for expert 0 in place of each of hundreds.


class ExpertLoading(NamedTuple):
    """How a runtime takes the experts of one model type."""

    obstacle: str | None = None  # Why they must stay in one tensor.
    numbered: bool = False  # Whether it wants the names w1, w2 and w3,
    spelled_out: bool = False  # or does not take those even from a source that has them.


@dataclass(frozen=True)
class ModuleModel(Model):
    tensors: list[TargetTensor] = field(default_factory=list)
    has_cut_experts: bool = False
    runtime: str | None = None  # The only one that has to load the output.
    suits_vllm: bool = False
    quantizes_cache: bool = False
    family_file: str | None = None  # By which the pass reads the model.
    # Patterns of what vLLM builds unquantized, of those that this model has.
    plain_layers: tuple[str, ...] = ()

    @property
    def family_name(self) -> str | None:
        return model_type_of(self.checkpoint)

    @functools.cached_property
    def run_weights(self) -> frozenset[str]:
        """Those in the layers that a forward pass runs, each by the name of its inputs' peak."""
        try:
            run = recognize(self.checkpoint, self.family_file)
        except InputError as error:
            raise InputError(
                "Static scales for activations or a cache come from running the model, which "
                "streamq cannot do. NVFP4A16 and FP8_DYNAMIC, without --kv-cache, need none. "
                f"The obstacle: {error}"
            ) from None
        assert run.config
        layers = range(run.config.layers)
        return frozenset(input_peak_name(w) for w in run.weights if w.layer in layers)


def read_modules(
    checkpoint: Checkpoint, experts: ExpertLoading, given: SourceOptions
) -> ModuleModel:
    reader = _ModuleReader(checkpoint, experts)
    ordered = sorted(checkpoint.tensors.values(), key=lambda stored: _in_order(stored.name))
    tensors = [each for stored in ordered for each in reader.take(stored)]
    if len({each.name for each in tensors}) < len(tensors):
        raise InputError(
            f"{checkpoint.source.locate()} holds the same experts both fused and one by one. "
            "Remove one of the two."
        )
    weights = [each.weights[0] for each in tensors]
    has_cut = any(weight.shape != weight.stored.shape for weight in weights)
    notes, plain = tuple(_notes(tensors)), _built_plain(checkpoint, tensors)
    if given.suits_vllm:
        tensors = [replace(t, refusal=BUILT_PLAIN) if t.name in plain else t for t in tensors]
    return ModuleModel(
        checkpoint,
        weights,
        dropped={},
        notes=notes,
        tensors=tensors,
        has_cut_experts=has_cut,
        runtime=given.runtime,
        suits_vllm=given.suits_vllm,
        quantizes_cache=given.quantizes_cache,
        family_file=given.family,
        plain_layers=tuple(dict.fromkeys(plain.values())),
    )


def _built_plain(checkpoint: Checkpoint, tensors: list[TargetTensor]) -> dict[str, str]:
    """From the name of each such tensor to its pattern."""
    known = quirks().vllm.plain_layers
    patterns = [*known["any"], *known.get(model_type_of(checkpoint), [])]
    return {
        tensor.name: pattern
        for tensor in tensors
        if not tensor.refusal and tensor.weights[0].expert is None
        for pattern in patterns
        if re.match(pattern, tensor.name.removesuffix(".weight"))
    }


def _in_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _notes(tensors: list[TargetTensor]) -> Iterator[str]:
    sizes: dict[str, list[tuple[int, str]]] = {}
    for each in tensors:
        if each.refusal and each.role not in (Role.EMBEDDING, Role.HEAD, Role.ROUTER):
            sizes.setdefault(each.refusal, []).append((math.prod(each.shape), each.name))
    total = max(1, sum(math.prod(each.shape) for each in tensors))
    for obstacle, own in sizes.items():
        if (share := sum(size for size, _ in own) / total) > _NOTABLE_SHARE:
            yield f"{share:.0%} of the weights, such as {max(own)[1]}, are left alone: {obstacle}."


class _ModuleReader:
    def __init__(self, checkpoint: Checkpoint, experts: ExpertLoading) -> None:
        self.experts, self.model_type = experts, model_type_of(checkpoint)
        config = checkpoint.config or {}
        self.values: dict[str, Any] = text_model(config)
        self.is_tied = has_tied_head(config)
        # A layer that widens is taller than wide, unless it is stored as [in, out].
        self.has_conv1d = any(
            name.endswith((".c_attn.weight", ".c_fc.weight"))
            and len(stored.shape) == 2
            and stored.shape[0] < stored.shape[1]
            for name, stored in checkpoint.tensors.items()
        )

    def take(self, stored: StoredTensor) -> Iterator[TargetTensor]:
        name, layer = stored.name, number_in(stored.name)
        if not _is_stack(stored):
            match = EXPERT.fullmatch(name)
            role = _role(f"{match[1]}.0{name[match.end(2) :]}" if match else name, stored.shape)
            expert = int(match[2]) if match else None
            weight = Weight(BARE_SPECS[role], stored, stored.shape, 0, layer, expert)
            if match and self.experts.spelled_out and match[3] in SPELLED_OUT:
                name = f"{name[: match.start(3)]}{SPELLED_OUT[match[3]]}{name[match.end(3) :]}"
            yield TargetTensor(name, [weight], refusal=self._obstacle(name, role))
            return
        hidden, obstacle = self.values.get("hidden_size"), self.experts.obstacle
        numbered = self.experts.numbered
        cut = None if obstacle else _cut_experts(stored, self.model_type, hidden, numbered)
        if cut is None:
            obstacle = obstacle or "the config's hidden_size does not show how to cut these experts"
            role = Role.BIAS if len(stored.shape) == 2 else Role.EXPERT_GATE
            if role is not Role.BIAS and re.search("down_proj|output_linear", name):
                role = Role.EXPERT_DOWN
            weight = Weight(BARE_SPECS[role], stored, stored.shape, layer=layer)
            yield TargetTensor(name, [weight], refusal=obstacle)
            return
        for own, weight in cut.items():
            yield TargetTensor(own, [weight], refusal=self._obstacle(own, weight.spec.role))

    def _obstacle(self, name: str, role: Role) -> str | None:
        if role is Role.HEAD and self.is_tied:
            return "the head is tied to the embedding"
        if self.has_conv1d and _CONV1D.search(name):
            return "a Conv1D, stored as [in, out], not a linear layer"
        if name.endswith(".dt_proj.weight"):
            return "Mamba multiplies by this weight directly, past its linear layer"
        return _OBSTACLES.get(role)


def _is_stack(stored: StoredTensor) -> bool:
    dimensions = 2 if stored.name.endswith("_bias") else 3
    return len(stored.shape) == dimensions and bool(_STACK.fullmatch(stored.name))


def _cut_experts(
    stored: StoredTensor, model_type: str, hidden: object, numbered: bool
) -> dict[str, Weight] | None:
    """The matrices of single experts by name, or None if the shape does not show the layout."""
    match = _STACK.fullmatch(stored.name)
    assert match
    kind = match[2] or match[5] or _OTHER_NAMES[match[4]]
    names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    is_bias = match[3] == "_bias"
    experts, rows, columns = (*stored.shape, 1) if is_bias else stored.shape
    transposed = False
    if not is_bias:
        as_linear, as_transposed = (rows, columns) if kind == "down_proj" else (columns, rows)
        if hidden not in (rows, columns):
            return None
        listed = tuple(quirks().transformers.transposed_experts)
        expected = model_type.startswith(listed) and match[3] != "_blocks"
        transposed = expected if as_linear == as_transposed else as_transposed == hidden
    if transposed:
        rows, columns = columns, rows
    if rows % len(names):
        return None
    row_step, column_step = (1, rows) if transposed else (columns, 1)
    each = rows // len(names)

    # A tensor that interleaves gate and up is halved like the rest: its loader joins the outputs
    # of the halves again before it tells the two apart.
    cut, layer = {}, number_in(stored.name)
    shape = (each,) if is_bias else (each, columns)
    strides = (row_step, column_step) if transposed else None
    for expert in range(experts):
        for half, name in enumerate(names):
            module = f"{match[1]}.experts.{expert}.{NUMBERED_NAMES[name] if numbered else name}"
            own = f"{module}.{'bias' if is_bias else 'weight'}"
            spec = BARE_SPECS[_role(own.replace(f".experts.{expert}.", ".experts.0."), shape)]
            start = expert * rows * columns + half * row_step * each
            cut[own] = Weight(spec, stored, shape, start, layer, expert, strides=strides)
    return cut
