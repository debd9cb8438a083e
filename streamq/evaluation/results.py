"""What `calibrate` and `eval` report. Their fields are the keys of --json."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertCoverage:
    experts: int  # In all layers.
    reached: int  # By at least one token.
    fewest_tokens: int
    median_tokens: int
    unreached: dict[int, list[int]]  # By layer.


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
