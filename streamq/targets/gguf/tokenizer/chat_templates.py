"""The default chat template and any named ones."""

import re

import msgspec

from streamq.checkpoints.side_files import TEMPLATE_FOLDERS
from streamq.containers.gguf_values import Value, string, strings
from streamq.targets.gguf.tokenizer.files import NamedTemplate, TokenizerFiles

_KEY = "tokenizer.chat_template"


class _TemplateFile(msgspec.Struct):
    chat_template: str | list[NamedTemplate] | dict[str, str] | None = None


def template_metadata(files: TokenizerFiles) -> dict[str, Value]:
    templates = _templates(files)
    metadata = {_KEY: string(templates.pop("default"))} if "default" in templates else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in sorted(templates.items())}
    if named:
        if not metadata:
            files.warnings.append(
                f"None of the chat templates ({', '.join(named)}) is named 'default', so "
                "llama.cpp may chat in another format. Copy one to chat_template.jinja."
            )
        metadata[f"{_KEY}s"] = strings(named)
        metadata |= {f"{_KEY}.{name}": string(text) for name, text in named.items()}
    return metadata


def _templates(files: TokenizerFiles) -> dict[str, str]:
    """As in transformers, files of their own outrank tokenizer_config.json."""
    given = (
        files.config.chat_template
        or files.json_or_empty("chat_template.json", _TemplateFile).chat_template
    )
    if isinstance(given, list):
        templates = {entry.name: entry.template for entry in given}
    else:
        templates = {"default": given} if isinstance(given, str) else dict(given or {})
    for name in sorted(files.names):
        folder, _, base = name.rpartition("/")
        if folder in TEMPLATE_FOLDERS and base.endswith(".jinja"):
            templates[base.removesuffix(".jinja")] = files.text(name)
    if "chat_template.jinja" in files.names:
        templates["default"] = files.text("chat_template.jinja")
    return templates
