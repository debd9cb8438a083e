"""How much KL divergence a matrix adds, from its relative squared error.

A normalized network cares for a signal's noise in proportion to the signal, so the figure depends
on what a matrix does, and hardly on its size or scale. The constants follow the diagonal Fisher
information of two real models; docs/reference/budgets.md has the method.
"""

from collections.abc import Sequence

from streamq.models.roles import Role
from streamq.models.weights import TargetTensor

# Of one layer in the middle of a model, times the number of layers.
_ATTENDING = {Role.ATTENTION_Q: 1.3, Role.ATTENTION_K: 1.6, Role.ATTENTION_V: 4.5}
_GATE, _UP_OR_DOWN = 1.8, 2.6
_ROUTED = 0.45  # A layer's experts together, beside a dense MLP.
_WRITING = {
    Role.ATTENTION_O: 1.1,
    Role.MLP_GATE: _GATE,
    Role.SHARED_GATE: _GATE,
    Role.EXPERT_GATE: _GATE * _ROUTED,
    **dict.fromkeys((Role.MLP_UP, Role.MLP_DOWN, Role.SHARED_UP, Role.SHARED_DOWN), _UP_OR_DOWN),
    **dict.fromkeys((Role.EXPERT_UP, Role.EXPERT_DOWN), _UP_OR_DOWN * _ROUTED),
    Role.MIXER_OUT: _UP_OR_DOWN,
}
_UNSTUDIED = max(_ATTENDING.values())  # Too many bits cost less than too few.
_HEAD, _EMBEDDING = 4.5, 0.7
# The first layers make up much of the residual stream, and the last write straight to the logits.
_AT_START, _AT_END, _AT_END_OF_MIXTURE = 3.0, 6.0, 3.0
# Near 2 bits errors stop adding up: each layer also magnifies those of the layers below it.
_COMPOUNDING = 12.0


class Sensitivity:
    def __init__(self, tensors: Sequence[TargetTensor], is_linear: bool) -> None:
        """Jobs of the first release go on with the linear model."""
        self._layers = 1 + max((tensor.weights[0].layer or 0 for tensor in tensors), default=0)
        self._is_tied = all(tensor.role is not Role.HEAD for tensor in tensors)
        is_mixture = any(tensor.role is Role.EXPERT_DOWN for tensor in tensors)
        self._at_end = _AT_END_OF_MIXTURE if is_mixture and not is_linear else _AT_END
        self._compounding = 0.0 if is_linear else _COMPOUNDING

    def harm(self, tensor: TargetTensor, error: float) -> float:
        """For an expert's matrix, that of the same matrix in all of the layer's experts."""
        role, layer, more = tensor.role, tensor.weights[0].layer, self._compounding * error
        if role is Role.HEAD:
            return error * (_HEAD * (1 + more))
        if role is Role.EMBEDDING:
            return error * ((_EMBEDDING + _HEAD * self._is_tied) * (1 + more))
        if role not in _WRITING or layer is None:
            return error * (_ATTENDING.get(role, _UNSTUDIED) * (1 + more) / self._layers)
        depth = 1 + _AT_START / (1 + layer) ** 2 + self._at_end / (self._layers - layer) ** 2
        return error * (tensor.halves * _WRITING[role] * (depth + more) / self._layers)
