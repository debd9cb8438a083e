"""What the cards and the page both say of the outputs, as plain text."""

import math

from streamq.releases.listing import Listed, Listing
from streamq.sizes import format_size

_FORMATS = {"gguf": "GGUF", "mlx": "MLX", "jang": "JANG", "auto-round": "AutoRound", "bf16": "BF16"}


def format_name(target: str) -> str:
    return _FORMATS.get(target, target)


def by_size(listing: Listing) -> list[Listed]:
    return sorted(listing.outputs, key=lambda output: output.download_bytes)


def divergence(listing: Listing, output: Listed) -> float | None:
    value = output.kl_divergence
    if listing.unscored or value is None or not math.isfinite(value):
        return None
    return max(0.0, value)  # Rounding can leave it just below.


def is_scored(listing: Listing) -> bool:
    return any(divergence(listing, output) is not None for output in listing.outputs)


def heading(listing: Listing) -> list[str]:
    scores = ["KL divergence", "Top-1"] if is_scored(listing) else []
    return ["Download", "Bits/weight", *scores]


def figures(listing: Listing, output: Listed) -> list[str]:
    """The cells under `heading`."""
    cells = [format_size(output.download_bytes), f"{output.bits_per_weight:.2f}"]
    if not is_scored(listing):
        return cells
    value, error = divergence(listing, output), output.kl_standard_error
    if value is None:
        return [*cells, "not scored", "not scored"]
    # Alike in every row, so that the points line up, and enough for the least to show.
    least = min(filter(None, (divergence(listing, each) for each in listing.outputs)), default=1)
    places = min(6, max(4, 1 - math.floor(math.log10(least))))
    spread = f" ± {error:.{places}f}" if error is not None and math.isfinite(error) else ""
    agreement = "unknown" if output.top1_agreement is None else f"{output.top1_agreement:.1%}"
    return [*cells, f"{value:.{places}f}{spread}", agreement]


def explanation(listing: Listing) -> list[str]:
    """In paragraphs."""
    if not is_scored(listing):
        return [f"Nothing in this release was scored. {listing.unscored or ''}".strip()]
    text = f" of {listing.text}" if listing.text else ""
    if listing.text == "the built-in text":
        text = " of streamq's built-in text, which a model wrote"
    return [
        "KL divergence is how far an output's predictions of the next token are from the source's "
        "(± its standard error; lower is better). Top-1 agreement is how often both rank the same "
        "token first.",
        f"They were measured on {listing.tokens:,} tokens{text}. The scores come from decoding the "
        "weights in one forward pass, not from each runtime.",
    ]


def remarks(listing: Listing) -> list[tuple[str, str]]:
    """Each note once, after the labels of the outputs that have it."""
    labels: dict[str, list[str]] = {}
    for output in by_size(listing):
        notes = output.notes
        if is_scored(listing) and divergence(listing, output) is None:
            why = [] if output.kl_divergence is None else ["Its KL divergence is not finite."]
            notes = [" ".join(["Not scored.", *why, *notes])]
        for note in dict.fromkeys(notes):
            labels.setdefault(note, []).append(output.label)
    return [(", ".join(own), note) for note, own in labels.items()]
