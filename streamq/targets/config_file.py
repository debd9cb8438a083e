"""The output's config.json, which says nothing that was true only of the source."""

import json
from dataclasses import replace
from typing import Any

from streamq.checkpoints.side_files import CONFIG
from streamq.targets.target import Files


def without_source_path(values: dict[str, Any]) -> dict[str, Any]:
    """It is often a private path, and never this model's."""
    return {key: value for key, value in values.items() if key != "_name_or_path"}


def as_bfloat16(values: dict[str, Any]) -> dict[str, Any]:
    return values | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in values}


def with_config(files: Files, values: dict[str, Any]) -> Files:
    text = json.dumps(values, indent=2) + "\n"
    return replace(files, generated={**files.generated, CONFIG: text.encode()})
