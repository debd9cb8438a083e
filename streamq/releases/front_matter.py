"""A card's metadata. The Hub refuses a whole upload for one value that it does not accept."""

import re

from huggingface_hub import ModelCardData

from streamq.releases.addresses import on_hub, source_of
from streamq.releases.listing import Listed, Listing
from streamq.reports.markup import printable

_HUB_LICENCES = """
    afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m
    bigscience-bloom-rail-1.0 bigscience-openrail-m bsd bsd-2-clause bsd-3-clause
    bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5 cc-by-3.0 cc-by-4.0 cc-by-nc-2.0
    cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0 cc-by-nc-sa-3.0
    cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0
    epl-2.0 etalab-2.0 eupl-1.1 eupl-1.2 fair-noncommercial-research-license gemma gfdl gpl gpl-2.0
    gpl-3.0 grok2-community h-research intel-research isc lgpl lgpl-2.1 lgpl-3.0 lgpl-lr llama2
    llama3 llama3.1 llama3.2 llama3.3 llama4 lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1
    openmdw-1.0 openmdw-1.1 openrail openrail++ osl-3.0 other pddl postgresql unknown unlicense
    wtfpl zlib"""
# By target: its library, and its tags.
_ECOSYSTEMS = {
    "gguf": ("gguf", ["gguf", "llama.cpp"]),
    "mlx": ("mlx", ["mlx"]),
    "jang": ("mlx", ["mlx", "jang"]),
    "compressed-tensors": ("transformers", ["compressed-tensors", "vllm"]),
    "auto-round": ("transformers", ["auto-round"]),
    "bf16": ("transformers", []),
}
# Tags of the source's format, runtime or precision, and those that the Hub derives by itself.
_SOURCE_ONLY = re.compile(
    r"""(sentence-)?transformers(\.js)? | pytorch | tf | tensorflow | jax | flax | keras | onnx
    | openvino | coreml | tflite | safetensors | gguf(-.*)? | ggml | llama[.-]?cpp | ollama
    | mlx(-.*)? | jang | vllm | sglang | compressed-tensors | llm-?compressor | auto-?round | awq
    | gptq | exl\d | bitsandbytes | bnb | modelopt | imatrix | unquantized | \d+-?bits?
    | (mx|nv)?fp\d+ | bf16 | b?float\d+ | int\d+ | w\d+a\d+ | text-generation-inference
    | \w+_compatible | (base_model|license|region|deploy):.*""",
    re.VERBOSE | re.IGNORECASE,
)
_SEEING = {"image-text-to-text", "image-to-text", "video-text-to-text", "vision", "multimodal"}
# PyYAML leaves some of these bare, and YAML 1.2 then reads a number where a string must be.
_NUMBER = re.compile(r"[-+]?(\.?\d[\d._]*(e[-+]?\d+)?|0o[0-7]+)", re.IGNORECASE)
_HTTPS = re.compile(
    r"https://[\w.-]+(:\d+)?([/?#]([\w.~:/?#@!$&'()*+,;=-]|%[\da-fA-F]{2})*)?", re.A
)


def declared(listing: Listing, key: str) -> list[str]:
    value = listing.front_matter.get(key, [])
    return [each for each in ([value] if isinstance(value, str) else value) if each.strip()]


def front_matter(listing: Listing, outputs: list[Listed]) -> str:
    source = source_of(listing)
    # Where the tower is known to be gone, the model no longer sees.
    is_blind = all(o.target in ("gguf", "jang") and not o.mmproj for o in outputs)
    untrue = _SEEING if is_blind else set()
    tasks = [t for t in declared(listing, "pipeline_tag") if re.fullmatch("[a-z][a-z0-9-]*", t)]
    task = next(("text-generation" if task in untrue else task for task in tasks), None)
    library = _ECOSYSTEMS.get(outputs[0].target, (None, []))[0]
    data = ModelCardData(
        base_model=source,
        language=_languages(listing) or None,
        library_name="vllm" if outputs[0].runtime == "vllm" else library,
        pipeline_tag=task,
        tags=_tags(listing, outputs, untrue),
        base_model_relation=source and "quantized",
    )
    for key, value in _licence(listing).items():
        data[key] = value
    return f"---\n{data.to_yaml()}\n---"


def licence_link(listing: Listing) -> str | None:
    for given in declared(listing, "license_link")[:1]:
        given = given.strip().removeprefix("./")
        if _HTTPS.fullmatch(given) or given in ("LICENSE", "LICENSE.md"):
            return given
        source = source_of(listing)
        if source and re.fullmatch(r"\w[\w .-]*(/\w[\w .-]*)*", given):
            return on_hub(source, "blob", listing.commit or "main", given)
    return None


def _licence(listing: Listing) -> dict[str, str | list[str] | None]:
    """One that the Hub does not list is "other". The card's body has the source's own words."""
    given = [each.strip().lower() for each in declared(listing, "license")]
    unlisted = [each for each in given if each not in _HUB_LICENCES.split()]
    ids = list(dict.fromkeys("other" if each in unlisted else each for each in given))
    # Only case and spacing may change: without its sign, "GPL-2.0+" is another licence.
    names = declared(listing, "license_name") or unlisted
    slug = re.sub("[ _]+", "-", names[0].strip().lower()) if len(names) == 1 else ""
    is_slug = re.fullmatch("[a-z0-9.-]+", slug) and not _NUMBER.fullmatch(slug)
    return {
        "license": ids[0] if len(ids) == 1 else ids or None,
        "license_name": slug if is_slug else None,
        "license_link": licence_link(listing),
    }


def _languages(listing: Listing) -> list[str]:
    """The Hub takes no region or script, so "zh-CN" is "zh"."""
    form = r"([a-z]{2,3}|code|multilingual)([-_][a-z0-9]{2,4})*"
    matches = (re.fullmatch(form, each.lower()) for each in declared(listing, "language"))
    return list(dict.fromkeys(match[1] for match in matches if match))


def _tags(listing: Listing, outputs: list[Listed], untrue: set[str]) -> list[str]:
    own = [
        tag
        for output in outputs
        for tag in _ECOSYSTEMS.get(output.target, (None, []))[1]
        if (tag, output.runtime) != ("vllm", "transformers")
    ]
    kept = [
        printable(tag)
        for tag in declared(listing, "tags")
        if not (_SOURCE_ONLY.fullmatch(tag) or _NUMBER.fullmatch(tag) or tag.lower() in untrue)
    ]
    return list(dict.fromkeys([*own, "streamq", *kept]))
