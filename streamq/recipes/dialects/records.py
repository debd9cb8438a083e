"""What the dialects share that list a codec for each module."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

from streamq.recipes.number_sets import fold
from streamq.recipes.recipe import BadRecipeError, Rule

Record = TypeVar("Record")


def rules_from(
    records: Iterable[tuple[str, Record]], codec_of: Callable[[Record], str]
) -> tuple[Rule, ...]:
    """One rule for each codec. The order of the records does not matter."""
    codecs: dict[str, str] = {}
    for module, record in records:
        try:
            codec = codec_of(record)
        except BadRecipeError as error:
            raise BadRecipeError(f"{module:.200}: {error}") from None
        if codecs.setdefault(module, codec) != codec:
            raise BadRecipeError(
                f"it gives {module:.200} both {codecs[module]} and {codec}. Remove one"
            )
    modules: dict[str, list[str]] = defaultdict(list)
    for module, codec in codecs.items():
        modules[codec].append(module)
    return tuple(Rule(codec, tensors=fold(names)) for codec, names in sorted(modules.items()))
