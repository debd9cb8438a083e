"""One codec for every matrix but the routers: what --bits and a recipe's default ask for."""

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


def uniform_choice(role: Role, codec: Codec, reason: str) -> Choice:
    return _SPARED[role] if role in _SPARED and codec != COPY else Choice(codec, reason)


def is_never_a_matrix(role: Role) -> bool:
    return role in _SPARED and role is not Role.ROUTER
