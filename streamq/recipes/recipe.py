"""A recipe: ordered rules, of which the first that matches a weight wins."""

from dataclasses import dataclass

from streamq.codecs.codec import Codec
from streamq.models.roles import Role


@dataclass(frozen=True)
class Rule:
    codec: Codec
    reason: str
    roles: frozenset[Role] = frozenset(Role)


@dataclass(frozen=True)
class Recipe:
    rules: tuple[Rule, ...]

    def rule_for(self, role: Role) -> Rule:
        return next(rule for rule in self.rules if role in rule.roles)
