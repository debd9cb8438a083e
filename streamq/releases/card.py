"""The README.md of a repository, or of the whole release."""

from collections.abc import Iterator
from urllib.parse import quote

from streamq.releases import evidence
from streamq.releases.addresses import on_hub, relative, repo_of, source_of
from streamq.releases.commands import running, shell
from streamq.releases.front_matter import declared, front_matter, licence_link
from streamq.releases.listing import Listed, Listing
from streamq.releases.markdown import fenced, link, literal, table
from streamq.releases.plot import PLOT
from streamq.sizes import format_size


def card(listing: Listing, folder: str | None) -> str:
    """With no folder it is the overview, which is not uploaded and so has no front matter."""
    own = [output for output in evidence.by_size(listing) if folder in (None, output.folder)]
    blocks = [
        "" if folder is None else front_matter(listing, own),
        f"# {literal(listing.name if folder is None else folder)}",
        _introduction(listing, own),
        *_choice(listing, folder),
        *_running(listing, own, from_top=folder is None),
        f"## How {'it was' if len(own) == 1 else 'they were'} made",
        fenced("sh", (shell(output.command) for output in own)),
        *_licence(listing, from_top=folder is None),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _introduction(listing: Listing, own: list[Listed]) -> str:
    source = source_of(listing)
    model = link(listing.base_model or listing.name, source and on_hub(source))
    commit = f" at commit {literal(listing.commit[:12])}" if listing.commit else ""
    *others, last = dict.fromkeys(literal(evidence.format_name(o.target)) for o in own)
    formats = f"{', '.join(others)} and {last}" if others else last
    verb = "converted" if all(output.target == "bf16" for output in own) else "quantized"
    return (
        f"This is {model}{commit}, {verb} to {formats} with streamq. "
        f"The source takes {format_size(listing.source_bytes)}."
    )


def _choice(listing: Listing, folder: str | None) -> Iterator[str]:
    is_part = folder is not None and any(output.folder != folder for output in listing.outputs)
    yield "## Downloads"
    if is_part:
        yield "Those in **bold** are in this repository."
    rows = []
    for output in evidence.by_size(listing):
        name = link(output.label, _address(listing, output, folder))
        if is_part and output.folder == folder:
            name = f"**{name}**"
        if output.target == "gguf" and len(output.files) > 1:
            name += f" ({len(output.files)} parts)"
        if output.mmproj and output.folder == folder:
            name += f" + {link('mmproj', _file_address(listing, output.folder, output.mmproj))}"
        kind = literal(evidence.format_name(output.target))
        rows.append([name, kind, *evidence.figures(listing, output)])
    heading = ["Output", "Format", *evidence.heading(listing)]
    yield table(heading, rows, range(2, len(heading)))
    yield "\n".join(
        f"- {literal(labels)}: {literal(note)}" for labels, note in evidence.remarks(listing)
    )
    yield from map(literal, evidence.explanation(listing))
    if evidence.is_scored(listing):
        yield f"![KL divergence against download size]({PLOT})"


def _address(listing: Listing, output: Listed, folder: str | None) -> str | None:
    if folder is None:
        return relative(output.folder, "")
    repo = repo_of(listing, output.folder)
    if output.folder != folder:
        return repo and on_hub(repo)
    if repo and (output.target != "gguf" or len(output.files) > 1):
        return on_hub(repo, "tree", "main")
    return _file_address(listing, folder, output.files[0])


def _file_address(listing: Listing, folder: str, name: str) -> str:
    repo = repo_of(listing, folder)
    return on_hub(repo, "blob", "main", name) if repo else relative(name)


def _running(listing: Listing, own: list[Listed], *, from_top: bool) -> Iterator[str]:
    yield "## Run"
    for folder in dict.fromkeys(output.folder for output in own):
        snippets = [running(listing, o, from_top=from_top) for o in own if o.folder == folder]
        if from_top:
            yield f"From this folder, for {link(folder, relative(folder, ''))}:"
        elif all(snippet.is_local for snippet in snippets):
            yield "In the folder that you downloaded to:"
        elif any(snippet.is_local for snippet in snippets):
            yield "With `-hf`, llama.cpp downloads the files. For `-m`, download them first."
        for language in dict.fromkeys(snippet.language for snippet in snippets):
            alike = (snippet for snippet in snippets if snippet.language == language)
            yield fenced(language, (line for snippet in alike for line in snippet.lines))


def _licence(listing: Listing, *, from_top: bool) -> Iterator[str]:
    """In the source's own words, which the front matter cannot always hold."""
    names = declared(listing, "license_name")
    names += [each for each in declared(listing, "license") if each != "other" or not names]
    address = licence_link(listing)
    if from_top and address and not address.startswith("https:"):
        address = relative(listing.outputs[0].folder, address)
    address = address and quote(address, safe="%/:?#=+,;@")
    terms = [link(each, address) for each in declared(listing, "license_link")[:1]]
    names = list(dict.fromkeys(names))
    sentences = [f"The source's licence applies: {literal(', '.join(names))}."] if names else []
    sentences += [f"The terms are in {each}." for each in terms]
    if sentences:
        yield "## Licence"
        yield " ".join(sentences)
