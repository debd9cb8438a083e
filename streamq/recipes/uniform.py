"""The recipe of --bits and --group-size: one codec for every matrix but the routers."""

from streamq.codecs.affine import GROUP_SIZES, WIDTHS, Affine
from streamq.codecs.copy import COPY
from streamq.errors import InputError
from streamq.models.roles import Role
from streamq.recipes.recipe import Recipe, Rule


def uniform_recipe(bits: int, group_size: int) -> Recipe:
    for option, value, allowed in (
        ("--bits", bits, (*WIDTHS, 16)),
        ("--group-size", group_size, GROUP_SIZES),
    ):
        if type(value) is not int or value not in allowed:
            raise InputError(f"{option} {value!r} is not one of {', '.join(map(str, allowed))}.")
    if bits == 16:
        return Recipe((Rule(COPY, "--bits 16 only converts the layout"),))
    return Recipe(
        (
            Rule(COPY, "routers stay unquantized", frozenset({Role.ROUTER})),
            Rule(COPY, "norms and biases stay unquantized", frozenset({Role.NORM, Role.BIAS})),
            Rule(COPY, "not a linear layer", frozenset({Role.PARAMETER})),
            Rule(Affine(bits, group_size), f"--bits {bits} --group-size {group_size}"),
        )
    )
