"""What the public functions return. Each field is also a key of the command's --json output."""

from collections.abc import Callable
from dataclasses import dataclass, field

# Called with a stage's name, the bytes it has done, and its total. It may be called from a thread.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that differ only in their layer and expert numbers, which `name` shows as `*`."""

    name: str
    count: int
    shape: list[int]
    dtype: str
    codec: str | None
    reason: str | None
    weights: int
    bytes: int


@dataclass(frozen=True)
class UnmatchedRule:
    recipe: str
    rule: str  # A pattern, a selector, or names with number sets.
    count: int  # How many names that stands for.
    nearest: str | None
    dropped: str | None  # Why the output lacks the tensor, where the source has it.


@dataclass(frozen=True)
class RuleApplied:
    codec: str
    reason: str


@dataclass(frozen=True)
class Explanation:
    name: str
    sources: list[str]
    role: str
    layer: int | None
    codec: str
    reason: str
    rules: list[RuleApplied]  # The winner, then those that it outranks.


@dataclass(frozen=True)
class RecipeText:
    toml: str
    warnings: list[str]


@dataclass(frozen=True)
class Presets:
    presets: dict[str, str]  # From each name to what it does.


@dataclass(frozen=True)
class NearbySize:
    output_bytes: int
    bits_per_weight: float
    relative_loss: float  # The predicted KL divergence, over that of the plan.


@dataclass(frozen=True)
class PlanSummary:
    target: str
    family: str | None
    method: str
    fingerprint: str
    weights: int
    quantized_share: float
    bits_per_weight: float
    source_bytes: int
    output_bytes: int
    disk_bytes: int
    memory_bytes: int
    memory_cap_bytes: int
    workers: int
    pieces: int
    groups: list[TensorGroup]
    fallbacks: list[TensorGroup]
    dropped: list[TensorGroup]
    files: list[str]
    ignored_files: list[str]
    warnings: list[str]
    notes: list[str]
    unmatched_rules: list[UnmatchedRule]
    explanations: list[Explanation]
    family_file: str | None = None  # To start from, for a model type that has no family.
    nearby_sizes: list[NearbySize] = field(default_factory=list)  # Of a budget.
    core_seconds: float | None = None  # Expected of a pass with error feedback.


@dataclass(frozen=True)
class ExpertCoverage:
    experts: int  # In all layers.
    reached: int  # By at least one token.
    fewest_tokens: int
    median_tokens: int
    unreached: dict[int, list[int]]  # By layer.
    tokens: dict[int, list[int]] = field(default_factory=dict)  # Of each expert, by layer.


@dataclass(frozen=True)
class JobResult:
    output: str
    fingerprint: str
    already_finished: bool
    pieces: int
    pieces_resumed: int
    output_bytes: int
    bits_per_weight: float
    quantized_share: float
    relative_error: float
    seconds: float
    warnings: list[str]
    notes: list[str]
    method: str = "rtn"
    coverage: ExpertCoverage | None = None  # Where the job ran the model for error feedback.


@dataclass(frozen=True)
class Damage:
    file: str
    tensor: str | None
    problem: str


@dataclass(frozen=True)
class Verification:
    ok: bool
    tensors: int
    damaged: list[Damage]
    repaired: list[Damage]
    compared_with_source: bool
    source_differences: list[str]
    relative_error: float | None


@dataclass(frozen=True)
class OutputStatus:
    path: str
    state: str  # As that of `Status`, or "waiting".
    pieces: int
    pieces_done: int


@dataclass(frozen=True)
class Status:
    state: str  # "running", "interrupted" or "finished"
    fingerprint: str
    pieces: int
    pieces_done: int
    source_bytes: int
    source_bytes_done: int
    layers_done: int = 0  # Of error feedback or tuning, while the job is unfinished.
    outputs: list[OutputStatus] = field(default_factory=list)  # Of a release.


@dataclass(frozen=True)
class Inspection:
    kind: str  # "source" or "output"
    target: str | None
    family: str | None
    tensors: int
    weights: int
    bytes: int
    bits_per_weight: float
    relative_error: float | None
    files: list[str]
    groups: list[TensorGroup]


@dataclass(frozen=True)
class Calibration:
    output: str
    text: str | None  # None for random tokens.
    sequences: int
    tokens: int
    entries: int
    layers: int
    layers_resumed: int
    coverage: ExpertCoverage | None
    seconds: float
    warnings: list[str]


@dataclass(frozen=True)
class Scores:
    kl_divergence: float  # From the source, in nats for each token.
    kl_standard_error: float | None  # It takes two sequences.
    top1_agreement: float
    perplexity: float
    kl_by_sequence: list[float]


@dataclass(frozen=True)
class OutputQuality:
    output: str
    kind: str
    weight_bytes: int
    bits_per_weight: float
    scores: Scores | None  # None if its logits are not finite.
    notes: list[str]


@dataclass(frozen=True)
class Evaluation:
    source: str
    text: str
    sequences: int
    tokens: int
    source_bytes: int
    source_perplexity: float
    outputs: list[OutputQuality]
    seconds: float
    warnings: list[str]


@dataclass(frozen=True)
class Report:
    file: str
    tensors: int
    fallbacks: int


@dataclass(frozen=True)
class ReleasedOutput:
    label: str
    target: str
    path: str  # In the release's folder.
    state: str  # "made", "updated" or "kept"; in a dry run, "planned" or "kept".
    method: str
    output_bytes: int
    bits_per_weight: float
    pieces: int
    pieces_resumed: int
    relative_error: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    url: str | None = None  # Of its repository, once it is uploaded.


@dataclass(frozen=True)
class ReleaseResult:
    output: str
    dry_run: bool
    outputs: list[ReleasedOutput]
    output_bytes: int
    disk_bytes: int  # The most that the run adds to the folder.
    memory_bytes: int  # The most that its jobs are expected to take.
    seconds: float
    warnings: list[str]
    notes: list[str]
