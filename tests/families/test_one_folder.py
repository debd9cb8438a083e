"""A family is one folder: adding one needs no other edit, and no other package names one."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
from generate_checkpoint import RandomValues, family_tensors, model_config, write_checkpoint
from support.commands import run_json
from support.tokenizer_files import write_byte_bpe

import streamq
from streamq.checkpoints.checkpoint import read_checkpoint
from streamq.checkpoints.source import find_source
from streamq.families.gguf_architecture import Architecture
from streamq.families.registry import family_names, load_family, read_merged

PACKAGE = Path(streamq.__file__).parent

# A Llama under other names, so that a Llama with the same weights says what must come out.
TRIAL = {
    "family.toml": """
extends = ["llama"]
renames = { "transformer.blocks." = "model.layers." }

[weights.attention_o]
names = ["model.layers.{layer}.self_attn.dense.weight"]
mlx = "model.layers.{layer}.self_attn.o_proj.weight"
""",
    "config.py": """
from streamq.models.family import FamilyLogic

class Logic(FamilyLogic):
    def respell(self, values, path):
        values["intermediate_size"] = values["mlp_ratio"] * values["hidden_size"]

    def mlx_config(self, values):
        return values | {"model_type": "llama"}
""",
    "gguf.toml": 'extends = ["llama"]',
    "gguf.py": """
def describe(hparams):
    hparams.put_count("mlp_ratio", hparams.config.count("mlp_ratio"))
""",
    "quirks.toml": '[transformers]\nsplit_layers = ["trial"]',
    "arithmetic.py": "from streamq.families.llama.arithmetic import layer_spec",
}


def write_model(folder, config, tensors):
    write_checkpoint(folder, config, tensors, RandomValues(0, "BF16").runs)
    write_byte_bpe(folder)
    return folder


def contents(output):
    checkpoint = read_checkpoint(find_source(output))
    folder = output if output.is_dir() else output.parent
    return {
        name: (each.shape, (folder / each.file).read_bytes()[each.offset :][: each.size])
        for name, each in checkpoint.tensors.items()
    }


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    """A folder with the two models, and a copy of the package that has the new family."""
    root = tmp_path_factory.mktemp("trial")
    folder = shutil.copytree(PACKAGE, root / "streamq") / "families/trial"
    folder.mkdir()
    for name, text in TRIAL.items():
        (folder / name).write_text(text)
    config = model_config("llama", layers=2, experts=0, hidden=256, width=512, vocabulary=512)
    tensors = family_tensors("llama", config, "BF16")
    write_model(root / "llama", config, tensors)
    del config["intermediate_size"]
    renamed = {
        name.replace("model.layers.", "transformer.blocks.").replace("o_proj", "dense"): tensor
        for name, tensor in tensors.items()
    }
    write_model(root / "trial", config | {"model_type": "trial", "mlp_ratio": 2}, renamed)
    return root


@pytest.fixture
def in_the_copy(trial, monkeypatch):
    monkeypatch.chdir(trial)
    return lambda *arguments: run_json(*arguments, env={"PYTHONPATH": str(trial)})


def test_a_new_folder_converts_to_mlx_with_the_estimate(trial, in_the_copy, tmp_path):
    result = in_the_copy("quantize", "trial", tmp_path / "new", "--method", "search")
    assert result["warnings"] == []
    streamq.quantize(trial / "llama", tmp_path / "known", method="search")
    assert contents(tmp_path / "new") == contents(tmp_path / "known")
    assert json.loads((tmp_path / "new/config.json").read_text())["model_type"] == "llama"


def test_a_new_folder_converts_to_gguf_with_the_estimate(trial, in_the_copy, tmp_path):
    new, known = tmp_path / "new/model.gguf", tmp_path / "known/model.gguf"
    assert in_the_copy("quantize", "trial", new, "--method", "search")["warnings"] == []
    (same_name := tmp_path / "trial").symlink_to(trial / "llama")
    streamq.quantize(same_name, known, method="search")
    assert contents(new) == contents(known)
    assert read_checkpoint(find_source(new)).gguf_metadata["llama.mlp_ratio"].value == 2


def test_a_new_folder_brings_its_quirks(in_the_copy):
    plan = in_the_copy("plan", "trial", "--to", "compressed-tensors", "--method", "rtn")
    assert any("splits linear layers of trial" in warning for warning in plan["warnings"])


@pytest.mark.parametrize("name", family_names("gguf"))
def test_a_gguf_layout_names_every_weight_that_its_family_always_has(name):
    layout = read_merged(name, "gguf")
    assert layout.keys() <= set(Architecture.__struct_encode_fields__)
    always = {key for key, spec in load_family(name).weights.items() if not spec.only_if}
    assert always <= {*layout["tensors"], *layout.get("products", {}).values()}


# Words of the GGUF format itself that are also a family's name.
FORMAT_WORDS = {
    "targets/gguf/tokenizer/": {"llama", "llama4", "gemma4", "qwen2"},  # Kinds of tokenizer.
    "recipes/presets/llama_cpp.py": {"llama", "qwen2"},  # Architectures, of any GGUF source.
}


def words_in_code(path):
    """Of its strings and imports. llama.cpp, llama-quantize and llama_cpp are each one word."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from re.findall(r"\w+(?:[.-]\w+)*", node.value)
        elif isinstance(node, ast.ImportFrom):
            yield from [*node.module.split("."), *(alias.name for alias in node.names)]


@pytest.mark.parametrize(
    "package", ["models", "recipes", "targets", "forward", "importance", "budget", "evaluation"]
)
def test_no_other_package_names_a_family(package):
    names = {*family_names(), *(t for n in family_names() for t in load_family(n).model_types)}
    paths = list((PACKAGE / package).rglob("*.py"))
    assert paths
    for path in paths:
        place = path.relative_to(PACKAGE).as_posix()
        allowed = next((own for at, own in FORMAT_WORDS.items() if place.startswith(at)), set())
        assert not names.intersection(words_in_code(path)) - allowed, place
