"""Repository ids and percent-encoded links."""

import re
from urllib.parse import quote

from streamq.releases.listing import Listing

_NAME = r"\w(?:[\w.-]{0,94}\w)?"


def is_repo_id(text: str) -> bool:
    is_formed = re.fullmatch(f"{_NAME}/{_NAME}", text, re.ASCII)
    return bool(is_formed) and not re.search(r"--|\.\.|\.git$", text)


def repo_of(listing: Listing, folder: str) -> str | None:
    repo = f"{listing.owner}/{folder}"
    return repo if listing.owner and is_repo_id(repo) else None


def source_of(listing: Listing) -> str | None:
    return listing.base_model if is_repo_id(listing.base_model or "") else None


def relative(*parts: str) -> str:
    return "/".join([".", *(quote(part, errors="replace") for part in parts)])


def on_hub(repo: str, *parts: str) -> str:
    return "https://huggingface.co" + relative(repo, *parts)[1:]
