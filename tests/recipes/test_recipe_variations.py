"""Each dialect as people have it, and each target with the recipes that people get wrong."""

import os
import tomllib

import pytest
from support.dialects import FAMILY, JSON_RECIPES, O0, O1, RECIPES, variations
from support.plans import settings_of
from support.recipes import axquant, codecs_of, published, recipe_file
from support.targets import every_quantizing_target, plan_for, tiny_model

import streamq
from streamq.recipes.pasted_text import read_unwrapped
from streamq.recipes.reading import read_recipe

# For each target: its dialects, and two codecs that are not its default.
DIALECTS = {
    "mlx": ("toml", "mlx", "axquant", "jang"),
    "jang": ("jang", "mlx"),
    "gguf": ("tensor-types",),
    "compressed-tensors": ("compressed-tensors",),
    "auto-round": ("auto-round",),
}
CODECS = {
    "mlx": ("affine-6-g64", "affine-3-g64"),
    "jang": ("affine-6-g64", "affine-3-g64"),
    "gguf": ("ggml-q6_k", "ggml-q4_0"),
    "compressed-tensors": ("ct-int8-g128", "ct-nvfp4"),
    "auto-round": ("ar-mxfp4-a4", "ar-mxfp8"),
}
PAIRS = [(target, dialect) for target, own in DIALECTS.items() for dialect in own]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("variations") / "model", headers_only=True)


def toml_rules(folder, *rules):
    entries = (f'[[rule]]\nname = "{name}"\ncodec = "{codec}"\n' for name, codec in rules)
    return recipe_file(folder, "".join(entries))


@pytest.mark.parametrize("dialect", RECIPES)
def test_every_variation_reads_as_the_clean_file(dialect, tmp_path):
    clean = read_recipe(recipe_file(tmp_path, RECIPES[dialect]))
    assert len(clean.rules) >= 1
    for name, vary in variations(dialect).items():
        assert read_recipe(recipe_file(tmp_path, vary(RECIPES[dialect]))) == clean, name


def test_every_variation_of_a_family_file_reads_as_the_clean_one(tmp_path):
    for name, vary in variations("family").items():
        text = settings_of(family=recipe_file(tmp_path, vary(FAMILY))).family
        assert tomllib.loads(text) == tomllib.loads(FAMILY), name


def test_typography_stays_in_strings_and_comments(tmp_path):
    text = '# \u201ca\u201d\u2003\nname = "\u2018b\u2019\u200d"\nc = """\n\u201cd"""'
    assert read_unwrapped(recipe_file(tmp_path, text)) == text


@pytest.mark.parametrize(
    ("name", "dialect", "step"),
    [
        ("autoround-mx.txt", "auto-round", 9),
        ("axquant-execution.json", "axquant", 99),
        ("jang-config.json", "jang", 1),
        ("llamacpp-tensor-types.txt", "tensor-types", 1),
        ("mlx-mixed.json", "mlx", 1),
    ],
)
def test_variations_of_the_published_recipes(name, dialect, step, tmp_path):
    """The large ones get only some, unless STREAMQ_FUZZ_SCALE asks for a long run."""
    clean, text = read_recipe(published(name)), read_unwrapped(published(name))
    step = 1 if "STREAMQ_FUZZ_SCALE" in os.environ else step
    for name, vary in list(variations(dialect).items())[::step]:
        path = recipe_file(tmp_path, vary(text))
        found = read_recipe(path)
        assert (found.rules, found.default, found.preset) == (
            *(clean.rules, clean.default, clean.preset),
        ), name
        path.unlink()


@pytest.mark.parametrize(("target", "dialect"), PAIRS)
def test_a_wrapped_recipe_from_a_pipe_gives_the_clean_plan(target, dialect, source, tmp_path):
    text, forms = RECIPES[dialect], variations(dialect)
    clean = plan_for(target, source, recipe=recipe_file(tmp_path, text))
    for name in ("whole config", "lower case", "pipes", "crlf and blank lines", "fence"):
        text = forms.get(name, str)(text)
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "wb") as pipe:
        pipe.write(text.encode())
        pipe.close()
        piped = plan_for(target, source, recipe=f"/dev/fd/{reading}")
    assert piped.fingerprint == clean.fingerprint != plan_for(target, source).fingerprint
    assert not piped.unmatched_rules


@every_quantizing_target
def test_a_dialect_for_another_target_is_refused(target, source, tmp_path):
    near = {"mlx": (), "jang": ("axquant",), "compressed-tensors": ("auto-round",)}.get(target, ())
    for dialect in RECIPES.keys() - {*DIALECTS[target], *near}:
        with pytest.raises(streamq.InputError, match=r"cannot hold|matches no tensor|--to mlx"):
            plan_for(target, source, recipe=recipe_file(tmp_path, RECIPES[dialect]))


@pytest.mark.parametrize(("target", "dialect"), PAIRS)
def test_a_misspelt_name_is_reported_with_the_nearest(target, dialect, source, tmp_path):
    right, wrong, nearest = {
        "tensor-types": ("ffn_down", "ffn_dwon", "blk.0.ffn_down_exps"),
        "compressed-tensors": (r"mlp\\.gate", r"mlp\\.gaet", "model.layers.0.mlp.gate"),
        "jang": (f'"{O0}"', f'"{O1}": {{"bits": 8}}, "{O0}ect"', O0),
    }.get(dialect, ("0.self_attn", "0.self_atn", O0))
    path = recipe_file(tmp_path, RECIPES[dialect].replace(right, wrong))
    plan = plan_for(target, source, recipe=path)
    assert [rule.nearest for rule in plan.unmatched_rules] == [nearest]
    assert any(f"nearest: {nearest}" in warning for warning in plan.warnings)
    with pytest.raises(streamq.InputError, match="no tensor matches"):
        plan_for(target, source, recipe=path, strict=True)


def test_a_character_that_does_not_show_is_spelt_out(source):
    with pytest.raises(streamq.InputError, match=r"o_\\u200bproj"):
        streamq.plan(source, rule="o_\u200bproj=8")


@every_quantizing_target
def test_a_recipe_for_another_model_is_an_error(target, source, tmp_path):
    other = "transformer.h.0.attn.c_proj"
    manifest = {"tensor_quantization_manifest": {other: {"bits": 4}}, "profile": "JANG_2L"}
    recipes = {
        "mlx": [{"bits": 4, other: {"bits": 8}}, axquant({other: {}})],
        "jang": [{"quantization": manifest}],
        "gguf": ["ssm_out=Q8_0"],
        "compressed-tensors": [{"config_groups": {"W4A16": [other, "re:.*c_fc"]}}],
        "auto-round": [
            JSON_RECIPES["auto-round"]
            | {"block_name_to_quantize": "transformer.h", "extra_config": {}}
        ],
    }[target]
    paths = [recipe_file(tmp_path, each) for each in recipes]
    for path in (*paths, toml_rules(tmp_path, (other, CODECS[target][0]))):
        with pytest.raises(streamq.InputError, match="matches no tensor"):
            plan_for(target, source, recipe=path)


@every_quantizing_target
def test_the_plan_names_the_later_of_two_rules(target, source, tmp_path):
    first, second = CODECS[target]
    path = toml_rules(tmp_path, ("o_proj", first), ("layers.1.*.o_proj", second))
    found = plan_for(target, source, recipe=path, explain="o_proj").explanations
    assert [(each.codec, each.reason) for each in found] == [
        (first, "rule 1 of the recipe (name o_proj)"),
        (second, "rule 2 of the recipe (name layers.1.*.o_proj)"),
    ]
    assert [rule.codec for rule in found[1].rules[:2]] == [second, first]


@pytest.mark.parametrize(
    ("dialect", "name", "codec", "winner"),
    [
        ("tensor-types", "blk.0.attn_k", "ggml-q5_k", r"the pattern blk\.0\.attn_(q|k) in"),
        ("tensor-types", "blk.1.attn_k", "ggml-q6_k", "the pattern attn_[a-z]+ in"),
        ("compressed-tensors", O0, "ct-int4-g64", "the pattern (?!"),
        ("compressed-tensors", O1, "ct-int4-g64", "its own entry"),
        ("compressed-tensors", "lm_head", "copy", "its own entry"),
        ("auto-round", O0, "copy", "its own entry"),
        ("auto-round", "0.mlp.experts.1.up_proj", "ar-mxfp4", "the pattern .*mlp"),
        ("jang", O0, "affine-6-g32", "its own entry"),
        ("mlx", O1, "copy", "its own entry"),
        ("axquant", O0, "affine-6-g64", "its own entry"),
    ],
)
def test_the_plan_names_each_dialect_s_winner(dialect, name, codec, winner, source, tmp_path):
    path = recipe_file(tmp_path, RECIPES[dialect])
    [found] = streamq.plan(source, recipe=path, explain=name).explanations
    assert found.codec == codec
    assert found.reason.startswith(winner)


def test_entries_for_single_layers_share_a_row_of_the_plan(source):
    groups = streamq.plan(source, tensor_type=["blk.0.attn_v=Q4_0", "blk.1.attn_v=Q4_0"]).groups
    assert [group.count for group in groups if group.codec == "ggml-q4_0"] == [2]


@every_quantizing_target
@pytest.mark.parametrize("part", ["experts.1.down_proj", "experts.*.up_proj", "k_proj"])
def test_what_the_runtime_joins_needs_one_codec(target, part, source):
    rule = f"layers.0.*.{part}={CODECS[target][0]}"
    joins_all = target in ("compressed-tensors", "auto-round")
    if joins_all or part.startswith("experts.1"):
        group = r"(layers|blk)\.0\.\S*(experts|switch_mlp|_exps|q_proj,k_proj,v_proj)"
        with pytest.raises(streamq.InputError, match=f"{group}.* need one codec"):
            plan_for(target, source, rule=rule)
    else:  # MLX and llama.cpp keep these apart.
        assert list(codecs_of(source, to=target, rule=rule).values()).count(CODECS[target][0]) >= 1


@every_quantizing_target
def test_memory_is_understood_however_it_is_written(target, source):
    sizes = {"2g": 2**31, "2GB": 2 * 10**9, "2GiB": 2**31, "2 GB": 2 * 10**9, "1.5G": 3 * 2**29}
    for text, count in sizes.items():
        assert plan_for(target, source, memory=text).memory_cap_bytes == count
