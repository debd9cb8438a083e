import json
import re

import pytest
from support.dialects import JSON_RECIPES, RECIPES, TOML
from support.recipes import recipe_file

import streamq
from streamq.recipes.reading import read_recipe

pytestmark = pytest.mark.quick
BLOCKS = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]}
TEXTS = {
    **{name: RECIPES[name] for name in JSON_RECIPES},
    "toml": TOML.replace('"1"', "1").replace('"affine-5-g32"', "5"),
    "tuned": json.dumps(JSON_RECIPES["auto-round"] | {"iters": 10, "act_bits": 8}),
    "blocks": json.dumps({"config_groups": {"g": {"targets": ["Linear"], "weights": BLOCKS}}}),
}
NUMBER = re.compile(r"(?<=[ \[])\d+(?=[,\]}\n])")


@pytest.mark.parametrize("dialect", TEXTS)
def test_a_whole_number_may_have_a_point(dialect, tmp_path):
    text = TEXTS[dialect]
    plain, pointed = (recipe_file(tmp_path, t) for t in (text, NUMBER.sub(r"\g<0>.0", text)))
    assert read_recipe(pointed) == read_recipe(plain)
    with pytest.raises(streamq.InputError):
        read_recipe(recipe_file(tmp_path, NUMBER.sub(r"\g<0>.5", text)))


def test_what_jang_carries_over_keeps_its_numbers(tmp_path):
    content = JSON_RECIPES["jang"] | {"mtp": {"bits": 4.0}}
    assert repr(read_recipe(recipe_file(tmp_path, content)).sections["mtp"]) == "{'bits': 4.0}"
