"""What a recipe may ask of the planner. Every limit is far above any real recipe."""

from streamq.checkpoints.name_search import NameSearch, check_regex
from streamq.recipes.patterns import count_names, parse_numbers, without_sets
from streamq.recipes.recipe import BadRecipeError, Recipe, Rule
from streamq.sizes import MiB

LARGEST_FILE = 256 * MiB
LARGEST_NOT_JSON = 32 * MiB  # TOML and tensor types are far slower to parse.
MOST_VALUES = 20_000_000
MOST_RULES = 250_000
MOST_NAMES = 2_000_000
MOST_PATTERNS = 10_000  # That the number sets of one rule stand for.
LONGEST_NAME = 1024


def checked(recipe: Recipe) -> Recipe:
    """Whatever its dialect, and also where it comes from a stranger's manifest."""
    check_rule_count(len(recipe.rules) + len(recipe.blocks))
    if "" in (recipe.default, *(rule.codec for rule in recipe.rules)):
        raise BadRecipeError("it has a codec with no name. Fill it in")
    names, search = 0, NameSearch()
    for rule in recipe.rules:
        _check_rule(rule)
        search.account()
        names += sum(map(count_names, rule.tensors + rule.patterns))
        if names > MOST_NAMES:
            raise BadRecipeError(f"it names over {MOST_NAMES:,} tensors. Use name patterns")
    return recipe


def check_rule_count(count: int) -> None:
    if count > MOST_RULES:
        raise BadRecipeError(f"it has over {MOST_RULES:,} rules. Use patterns in their place")


def _check_rule(rule: Rule) -> None:
    for name in rule.tensors + rule.patterns:
        _check_name(name)
    if sum(map(count_names, rule.patterns)) > MOST_PATTERNS:
        raise BadRecipeError(
            f"a rule stands for over {MOST_PATTERNS:,} patterns. Use * for numbers"
        )
    if rule.layers:
        parse_numbers(rule.layers)
    if rule.regex == "":
        raise BadRecipeError("it has an empty name or pattern. Fill it in, or remove it")
    if rule.regex:
        _check_characters(rule.regex)
        check_regex(rule.regex)


def _check_name(name: str) -> None:
    _check_characters(name)
    plain = without_sets(name)
    if len(plain) > LONGEST_NAME:
        raise BadRecipeError(f"{name!r:.60} is longer than {LONGEST_NAME:,} characters. Shorten it")
    if without_sets(plain) != plain:
        raise BadRecipeError(f"{name!r:.60} has braces within braces. Write a set as {{0-3,7}}")


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRecipeError(f"{text!r:.60} has bytes that are not UTF-8. Type it again") from None
