"""A small recipe in each dialect for `targets.tiny_model`, and the forms that people give it."""

import json
import re

from support.recipes import axquant

O0, O1 = (f"model.layers.{layer}.self_attn.o_proj" for layer in (0, 1))
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
JSON_RECIPES = {
    "mlx": {"bits": 3, "group_size": 32, "mode": "affine", O0: {"bits": 6}, O1: False},
    "axquant": axquant({O0: {"bits": 6}, O1: {"method": "gptq"}, "lm_head": {"success": False}}),
    "jang": {
        "format": "jang",
        "quantization": {
            "profile": "JANG_3M",
            "block_size": 64,
            "tensor_quantization_manifest": {O0: {"bits": 6, "group_size": 32, "mode": "affine"}},
        },
        "chat": {"stop_token_ids": [2]},
    },
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "W8A16": ["Linear"],
            "group_0": {"targets": [r"re:(?!.*\.1\.).*(o|x)_proj$", O1], "weights": INT4},
        },
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
        "kv_cache_scheme": None,
    },
    "auto-round": {
        "quant_method": "auto-round",
        "bits": 8,
        "data_type": "mx_fp",
        "group_size": 32,
        "sym": True,
        "block_name_to_quantize": ["model.layers"],
        "extra_config": {O0: {"bits": 16}, r".*mlp\.experts.*": {"bits": 4}},
    },
}
TOML = f"""version = 1
to = "mlx"
default = "affine-5-g32"

[[rule]]
role = ["attention_q", "expert_down"]
codec = 8

[[rule]]
name = "layers.{{0-1}}.*.up_proj"
layers = "1"
codec = "mxfp4"

[[rule]]
tensor = ["{O0}"]
codec = "copy"
"""
TENSOR_TYPES = "blk\\.0\\.attn_(q|k)=Q5_K\nffn_down_exps=Q4_0\nattn_[[:alpha:]]+=Q6_K\n"
RECIPES = {
    **{name: json.dumps(content, indent=2) for name, content in JSON_RECIPES.items()},
    "toml": TOML,
    "tensor-types": TENSOR_TYPES,
}
FAMILY = r"""version = 1
name = "mine"
extends = ["qwen3_moe"]
aliases = { width = "moe_intermediate_size" }
defaults = { rope_theta = 10000.0 }

[drop]
'^(model\.)?extra\.' = "not loaded"

[weights.attention_q_norm]
shape = ["head_dim"]

[weights.expert_up]
role = "expert_up"
names = ["model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"]
shape = ["moe_intermediate_size", "hidden_size"]
"""


def _lines(form):
    return lambda text: "\n".join(map(form.format, text.splitlines()))


def _curly(text):
    return re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", text)


def _upper_values(text):
    words = r"affine|mx_fp|auto-round|compressed-tensors|int|group|jang|mlx|mxfp4|copy|attention_q"
    return re.sub(rf'"({words})"', lambda word: word[0].upper(), text)


ANY_TEXT = {
    **{
        encoding: lambda text, encoding=encoding: text.encode(encoding)
        for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "latin-1": lambda text: f"# caf\xe9\n{text}".replace(" ", "\xa0").encode("latin-1"),
    "windows-1252": lambda text: _curly(text).encode("cp1252"),
    "crlf and blank lines": lambda text: "\r\n" + text.replace("\n", " \r\n\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "indented": _lines("\t  {}"),
    "no-break spaces": lambda text: _lines("\xa0\u202f{}")(text.replace(" ", "\xa0")),
    "zero-width spaces": _lines("\u200b{}\ufeff"),
    "curly quotes": _curly,
    "pipes": lambda text: "| |\n| --- |\n" + _lines("| {} | |")(text.replace("|", "\\|")),
    "inline code": _lines("`{}`"),
    "fence": lambda text: f"\ufeff```text\r\n{text}\r\n```\r\n",
    "comments": lambda text: "# It's \u201cmine\u201d: {\n" * 999 + _lines('{} # a = "b')(text),
    "upper-case values": _upper_values,
}
JSON_ONLY = {
    "one line": lambda text: json.dumps(json.loads(text), separators=(",", ":")),
    "last commas": lambda text: re.sub(r"(?<![{\[\s,])(\s*[}\]])", r",\1", text) + ",",
    "slash comments": lambda text: "/* a\n'b */\n" + _lines('{} // "c",')(text),
    "printed by python": lambda text: repr(json.loads(text)),
    "no outer braces": lambda text: text.strip()[1:-1],
    "each key twice": lambda text: f"{text.strip()[:-1]},{text.strip()[1:]}",
}
BLOCKS_ONLY = {
    "with its key": lambda text: f'"quantization_config": {text},',
    "whole config": lambda text: f'{{"use_cache": 1, "use_cache": 2, "quantization": {text}}}',
    "text_config": lambda text: f'{{"text_config": {{"quantization_config": {text}}}}}',
}
TOML_ONLY = {
    "no spaces": lambda text: text.replace(" = ", "="),
    "last commas": lambda text: text.replace('"]', '",]'),
    "curly single quotes": lambda text: re.sub(r'"([^"\n]*)"', "\u2018\\1\u2019", text),
}
TENSOR_TYPES_ONLY = {
    "lower case": str.lower,
    "upper case": str.upper,
    "spaces": lambda text: text.replace("=", " = "),
    "one line": lambda text: " ".join(text.split()),
    "commas": lambda text: ",".join(text.split()) + ",",
    "quoted": _lines('"{}",'),
    "options": _lines("  --tensor-type '{}' \\"),
}


def variations(dialect):
    own = {"toml": TOML_ONLY, "family": TOML_ONLY, "tensor-types": TENSOR_TYPES_ONLY}
    is_block = dialect in ("mlx", "compressed-tensors", "auto-round")
    return ANY_TEXT | own.get(dialect, JSON_ONLY) | (BLOCKS_ONLY if is_block else {})
