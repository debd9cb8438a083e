"""What `eval` reports. These fields are the keys of --json."""

from dataclasses import dataclass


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
