"""Writes recipes, finds the published ones, and reads a plan's decisions."""

import json
import os
import uuid
from pathlib import Path

import pytest

import streamq


def published(name):
    if not (folder := os.environ.get("STREAMQ_TEST_RECIPES")):
        pytest.skip("STREAMQ_TEST_RECIPES does not name the folder of published recipes")
    return Path(folder) / name


def recipe_file(folder, content):
    text = json.dumps(content) if isinstance(content, dict) else content
    path = folder / uuid.uuid4().hex
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def axquant(records):
    usual = {"bits": 4, "group_size": 64, "method": "affine", "success": True}
    return {
        "schema_version": "axquant.quantizer-execution.v1",
        "records": [usual | own | {"module_path": module} for module, own in records.items()],
    }


def codecs_of(source, **options):
    """By module."""
    explanations = streamq.plan(source, explain="*", **options).explanations
    return {each.name.removesuffix(".weight"): each.codec for each in explanations}
