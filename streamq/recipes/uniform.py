"""One codec for every matrix but the routers: what --bits and a recipe's default ask for."""

from collections.abc import Mapping

from streamq.codecs.codec import Codec
from streamq.codecs.copy import COPY
from streamq.models.roles import Role
from streamq.recipes.recipe import Choice

_SPARED = {
    Role.ROUTER: Choice(COPY, "routers stay unquantized"),
    Role.NORM: Choice(COPY, "norms and biases stay unquantized"),
    Role.BIAS: Choice(COPY, "norms and biases stay unquantized"),
    Role.PARAMETER: Choice(COPY, "not a linear layer"),
}
# What the tools for GPU servers leave alone unless they are told otherwise.
SPARED_ON_SERVERS = {
    Role.EMBEDDING: "embeddings stay unquantized",
    Role.HEAD: "the head stays unquantized",
    Role.TOWER: "vision, audio and VAE parts stay unquantized",
    Role.OUTER: "matrices outside the numbered layers stay unquantized",
}


def uniform_choice(
    role: Role, codec: Codec, reason: str, spared: Mapping[Role, str] | None = None
) -> Choice:
    """`spared` has the target's own further exceptions, with their reasons."""
    if spared and role in spared and codec != COPY:
        return Choice(COPY, spared[role])
    return _SPARED[role] if role in _SPARED and codec != COPY else Choice(codec, reason)


def is_never_a_matrix(role: Role) -> bool:
    return role in _SPARED and role is not Role.ROUTER
