"""The commands that run an output, quoted so that they are safe to paste."""

import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass

from streamq.releases.addresses import repo_of
from streamq.releases.listing import Listed, Listing

_PROMPT = "Why is the sky blue?"
# llama.cpp takes a file with one of these in its name for something other than a model.
_NOT_A_MODEL = re.compile("imatrix|mmproj|mtp-|dflash-|eagle3-|dspark-")


@dataclass(frozen=True)
class Snippet:
    language: str
    lines: list[str]
    is_local: bool  # It names files, and no repository.


def shell(words: Iterable[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    try:
        data = word.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        data = word.encode(errors="surrogatepass")
    # So that a command is one line, and hides nothing.
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in "\\'!" else f"\\{b:03o}" for b in data)
    return f"$'{''.join(plain)}'"


def running(listing: Listing, output: Listed, *, from_top: bool) -> Snippet:
    """For the release's top folder, or else for a reader of the output's repository."""
    repo = None if from_top else repo_of(listing, output.folder)
    folder = f"./{output.folder}" if from_top else "."
    if output.target == "gguf":
        return _in_llama_cpp(listing, output, repo, folder)
    model = repo or folder
    if output.target == "mlx" and output.runtime == "mlx-vlm":
        prompt = ["--image", "photo.jpg", "--prompt", "Describe this picture."]
        words = ["mlx_vlm.generate", "--model", model, *prompt]
    elif output.target == "mlx":
        words = ["mlx_lm.generate", "--model", model, "--prompt", _PROMPT]
    elif output.runtime == "vllm" or (output.target == "compressed-tensors" and not output.runtime):
        words = ["vllm", "serve", model, "--host", "127.0.0.1"]
    else:
        return _in_python(output.target, repo, folder)
    return Snippet("sh", [shell(words)], not repo)


def _in_llama_cpp(listing: Listing, output: Listed, repo: str | None, folder: str) -> Snippet:
    program = "llama-mtmd-cli" if output.mmproj else "llama-cli"
    if repo and _is_found_by_label(listing, output):  # -hf also fetches the mmproj.
        return Snippet("sh", [shell([program, "-hf", f"{repo}:{output.label}"])], False)
    tower = ["--mmproj", f"{folder}/{output.mmproj}"] if output.mmproj else []
    return Snippet("sh", [shell([program, "-m", f"{folder}/{output.files[0]}", *tower])], True)


def _is_found_by_label(listing: Listing, output: Listed) -> bool:
    """llama.cpp takes the first model that has the tag as a whole word of its name."""
    if not re.fullmatch(r"\w+", output.label, re.ASCII):
        return False
    word = re.compile(f"(^|[-./]){output.label}[.-]", re.IGNORECASE)
    firsts = [each.files[0] for each in listing.outputs if each.folder == output.folder]
    models = [name for name in firsts if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)]
    return list(filter(word.search, models)) == output.files[:1]


def _in_python(target: str, repo: str | None, folder: str) -> Snippet:
    if target not in ("jang", "safetensors"):
        call = f"print(pipeline('text-generation', {repo or folder!r})({_PROMPT!r}))"
        return Snippet("python", ["from transformers import pipeline", "", call], not repo)
    imports = ["from huggingface_hub import snapshot_download"] if repo else []
    path = f"snapshot_download({repo!r})" if repo else repr(folder)
    if target == "jang":
        imports += ["from jang_tools.loader import load_jang_model", "from mlx_lm import generate"]
        calls = [
            f"model, tokenizer = load_jang_model({path})",
            f"print(generate(model, tokenizer, {_PROMPT!r}))",
        ]
    else:
        imports.insert(0, "import streamq")
        calls = [f"weights = streamq.open({path})  # No runtime loads this format."]
    return Snippet("python", [*imports, "", *calls], not repo)
