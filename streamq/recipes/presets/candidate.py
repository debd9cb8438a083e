"""What a preset may know of an output tensor."""

from typing import Protocol

from streamq.models.roles import Role
from streamq.models.weights import Weight


class Candidate(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def role(self) -> Role: ...

    @property
    def weights(self) -> list[Weight]: ...

    @property
    def refusal(self) -> str | None: ...
