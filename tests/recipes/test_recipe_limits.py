"""Limits on recipes and family files, and regexes that would never end."""

import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.dialects import JSON_RECIPES
from support.files import edit_tensors
from support.fuzzing import capped
from support.plans import settings_of
from support.recipes import recipe_file
from support.targets import tiny_model

import streamq
from streamq.checkpoints import name_search
from streamq.checkpoints.name_search import BadRegexError, NameSearch, check_regex
from streamq.checkpoints.packings.compressed import _Group, _targeting
from streamq.checkpoints.packings.pairing import UnreadableError
from streamq.recipes import limits, pasted_text

ENDLESS = r"(.|.|\w|\w\w)*\1\1\1\1\1\1"
NAME = "model.language_model.layers.12.mlp.experts.100.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("limits") / "model", headers_only=True)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(name_search, "PATTERN_SECONDS", 0.04)
    monkeypatch.setattr(name_search, "_SECONDS_A_NAME", 2e-6)


def manifest(**rule):
    stored = json.loads(settings_of().as_note())
    stored["recipes"] = [{"dialect": "TOML", "rules": [{"codec": "copy", **rule}]}]
    return {"format": "streamq-manifest", "version": 1, "settings": stored}


def compressed(pattern):
    return {"config_groups": {"W4A16": [f"re:{pattern}"]}}


TOO_MUCH = {
    "nests deeper than 100 levels": [
        '{"a":' * 101 + "1" + "}" * 101,
        '{"a":' * 100_000,
        "a = " + "[" * 100_000,
        "a." * 100_000 + "a = 1",
        "a = {" + '"a".' * 100_000 + "a = 1}",
    ],
    "1,000 characters or more": ["default = 0x" + "f" * 5000],
    "thousands of digits": ['{"bits": ' + "9" * 5000 + "}"],
    "over 250,000 rules": ["a=F16 " * 250_001],
    "longer than 1,024": [
        f'[[rule]]\nname = "{"[" * 100_000}"\ncodec = 4',
        JSON_RECIPES["auto-round"] | {"extra_config": {"a" + ".1" * 50_000: {"bits": 4}}},
    ],
    "longer than 100,000": [compressed("a" * 100_001)],
    "over 200,000 items": [
        compressed("(a?){4000000000}"),
        compressed("((a{99}){99}){99}"),
        compressed("(a{999}(?#()){999}"),
        compressed("(?x)(a{999} # [\n) {999}"),
        compressed("(" * 30 + "a" + ")+" * 30),
        compressed("(?i)" + "[\0-\uffff]" * 10_000),
    ],
    "too intricate": [compressed("()" * 20_000 + r".*.*\s")],
    "nests its groups": [compressed("(" * 5000 + ")" * 5000)],
    "not a regular expression": [compressed("a{" + "9" * 5000 + "}"), manifest(regex="(")],
    "codec with no name": [manifest(codec="")],
    "names over": [manifest(tensors=["{0-999999999}"])],
    "not a set of numbers": [manifest(layers="x")],
}


@pytest.mark.parametrize("cause", TOO_MUCH)
def test_a_limit_gives_a_quick_refusal(cause, source, tmp_path):
    for content in TOO_MUCH[cause]:
        path = recipe_file(tmp_path, content)
        with capped(), pytest.raises(streamq.InputError, match=cause):
            streamq.plan(source, recipe=path)


@pytest.mark.parametrize("option", ["recipe", "family", "tensor_type_file"])
def test_what_is_no_recipe_is_not_read_through(option, source, tmp_path):
    with (huge := recipe_file(tmp_path, "# text\n" * 1000)).open("a") as file:
        file.truncate(limits.LARGEST_FILE + 1)
    causes = {huge: "larger than 256", "/dev/zero": "binary", tmp_path: "a folder"}
    for path, cause in causes.items():
        with capped(memory=2**25), pytest.raises(streamq.InputError, match=f"{path}: .*{cause}"):
            streamq.plan(source, **{option: path})


def test_a_recipe_of_too_many_values_is_not_parsed(source, tmp_path, monkeypatch):
    monkeypatch.setattr(pasted_text, "MOST_VALUES", 100)
    with pytest.raises(streamq.InputError, match="over 100 lines or values"):
        streamq.plan(source, recipe=recipe_file(tmp_path, {"a": [[]] * 60}))


@pytest.mark.parametrize(
    "piece", ['"', '"\\', "'", '"""\\', "/*", "\u201c", "\u2018", ", ", " ", "|", "a=", "#", "[:"]
)
def test_our_own_regexes_take_any_text(piece, source, tmp_path):
    for start in ("", '{"a": 1,', "\u00e9 = ", "a=F16 b=F17 "):
        path = recipe_file(tmp_path, start + piece * 30_000 + "!")
        with capped(), pytest.raises(streamq.InputError):
            streamq.plan(source, recipe=path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * 2**20 + "\na = 1", "larger than 1.0 MiB"),
        ("extends = [" + '"llama",' * 201 + "]", "over 200 files"),
        ("[drop]\n" + "".join(f"a{n} = 'b'\n" for n in range(201)), "over 200 patterns"),
        (f'extends = ["llama"]\nweights.final_norm.shape = ["{"9" * 5000}"]', "shape of over"),
        (f'extends = ["qwen3_moe"]\nexperts = "{"9" * 5000}"', "over 5 digits"),
        ("a." * 100_000 + "a = 1", "nests deeper"),
    ],
    ids=range(6),
)
def test_limits_of_a_family_file(text, cause, source, tmp_path):
    with capped(), pytest.raises(streamq.InputError, match=cause):
        streamq.plan(source, family=recipe_file(tmp_path, text))


@pytest.mark.parametrize(
    "content",
    [
        f"{ENDLESS}=Q8_0",
        compressed(ENDLESS),
        JSON_RECIPES["auto-round"] | {"extra_config": {ENDLESS: {"bits": 4}}},
        manifest(regex=ENDLESS),
        compressed("(.*)" * 30 + r"\1\9\30\s"),
    ],
    ids=range(5),
)
def test_an_endless_regex_is_refused_in_any_thread(content, source, tmp_path, impatient):
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(streamq.InputError, match=r"recipe: .*takes over"),
    ):
        pool.submit(streamq.plan, source, recipe=recipe_file(tmp_path, content)).result()


def test_an_endless_regex_in_a_family_or_a_source_is_refused(model, tmp_path, impatient):
    edit_tensors(model, lambda tensors: tensors.update({f"x.{NAME}": np.ones(2, np.float32)}))
    family = recipe_file(tmp_path, f"extends = ['qwen3_moe']\n[drop]\n'{ENDLESS}' = 'why'")
    with capped(), pytest.raises(streamq.InputError, match=r"custom: drop .*takes over"):
        streamq.plan(model, family=family)
    with capped(), pytest.raises(UnreadableError, match=r"config_groups.*takes over"):
        _targeting(NAME, [_Group({}, [f"re:{ENDLESS}"])], NameSearch())


def test_a_regex_that_is_slow_on_each_of_many_names_is_refused(impatient):
    with capped(), pytest.raises(BadRegexError, match="takes over"):
        NameSearch().filter(r".*.*.*.*\s", [NAME] * 200_000, from_start=True)


@pytest.mark.parametrize(("limit", "value"), [("TOTAL_SECONDS", 0.01), ("MOST_MATCHES", 1000)])
def test_many_quick_rules_are_bounded_together(limit, value, source, monkeypatch):
    monkeypatch.setattr(name_search, limit, value)
    with pytest.raises(streamq.InputError, match="Use fewer and simpler patterns"):
        streamq.plan(source, rule=["*=4"] * 300)


def test_neither_waiting_nor_other_threads_count(impatient, monkeypatch):
    monkeypatch.setattr(name_search, "TOTAL_SECONDS", 0.1)
    NameSearch().filter(nested := r"(\w+\.)+experts\.\d+", [NAME])  # It pays for the import.
    search, done = NameSearch(), threading.Event()

    def spin():
        while not done.is_set():
            pass

    (other := threading.Thread(target=spin)).start()
    try:
        for _ in range(8):
            time.sleep(0.025)
            assert search.filter(nested, [NAME, "experts.1"]) == [NAME]
    finally:
        done.set()
        other.join()


@pytest.mark.parametrize(
    "pattern",
    [
        r".*model\.layers\.31\.mlp\.gate.*",
        r"^(?!.*(visual|mtp)).*mlp\.experts\.\d+\.(gate|up|down)_proj$",
        rf"(.*\.)?layers\.({'|'.join(map(str, range(61)))})\.mlp\.experts\.\d+\.\w+$",
    ],
    ids=range(3),
)
def test_usual_regexes_take_any_number_of_names(pattern, monkeypatch):
    monkeypatch.setattr(name_search, "PATTERN_SECONDS", 0.1)
    names = [NAME] * 30_000
    expected = names if re.match(pattern, NAME) else []
    assert NameSearch().filter(pattern, names, from_start=True) == expected


ATOMS = r"a b A . \. \d \w \b ^ $ \Z [ab] [^a] [[:alpha:]] [:a] \[: {e} {s<=1} {} { } \{ \1"
ATOMS += r" \x61 \141 \| []a] [|] [(] (?#|) (?#() (?i) (?x) #"
REPEATS = "* + ? *? ++ {2} {,2} {1,} |"
REGEXES = st.recursive(
    st.sampled_from(f"{ATOMS} {REPEATS}".split()),
    lambda inner: (
        st.lists(inner, min_size=2, max_size=4).map("".join)
        | st.builds(
            "({}{})".format, st.sampled_from(["", "?:", "?!", "?=", "?<!", "?>", "?i:"]), inner
        )
    ),
    max_leaves=8,
)
NAMES = ["", "a", "b", "A", "ab", "aab.1", "b.a", "a]", ":]", "a{e}", "a{}", "[:", "aa.bb", "1{"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@settings(max_examples=200)
@given(REGEXES, st.booleans())
def test_a_regex_chooses_as_it_does_in_re(pattern, from_start):
    try:
        check_regex(pattern)
    except BadRegexError:
        assume(False)
    compiled = re.compile(pattern)
    expected = list(filter(compiled.match if from_start else compiled.search, NAMES))
    assert NameSearch().filter(pattern, NAMES, from_start) == expected
