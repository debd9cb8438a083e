"""What a release's cards and its page say, as plain data. All text in it may be a stranger's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Listed:
    """One output."""

    label: str  # As "Q4_K_M", "MLX-4bit" or "48GB".
    target: str
    folder: str  # In the release. It is also the name of the repository.
    files: list[str]  # Its weight files in that folder; a runtime is given the first.
    download_bytes: int
    bits_per_weight: float
    method: str
    relative_error: float
    command: list[str]  # The words of the `streamq quantize` that makes it.
    runtime: str | None = None  # "mlx-vlm", "vllm" or "transformers", where it is made for one.
    mmproj: str | None = None
    kl_divergence: float | None = None
    kl_standard_error: float | None = None
    top1_agreement: float | None = None
    notes: list[str] = field(default_factory=list)  # On its scores, such as why it has none.


@dataclass(frozen=True)
class Listing:
    name: str  # The model's.
    outputs: list[Listed]
    source_bytes: int
    base_model: str | None = None  # Its Hub id.
    commit: str | None = None
    # The source's license, license_name, license_link, language, pipeline_tag and tags.
    front_matter: dict[str, str | list[str]] = field(default_factory=dict)
    owner: str | None = None  # On the Hub, if the release is uploaded.
    text: str | None = None  # What was scored on, in words: "the built-in text", or files' names.
    tokens: int = 0
    unscored: str | None = None  # Why nothing was scored, as a sentence.
