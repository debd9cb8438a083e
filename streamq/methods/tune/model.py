"""Takes two streams of hidden states through the model: the source's, and the tuned model's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from streamq.engine.chosen_parts import ChosenMatrix, ChosenParts
from streamq.engine.runners.runner import Meter
from streamq.forward.devices import CPU, best_device
from streamq.forward.forward_pass import ForwardPass, Tokens
from streamq.forward.memory import SmallCapError
from streamq.methods.tune.layer import LayerTuner, Stream
from streamq.methods.tune.matrices import Matrices
from streamq.methods.tune.memory import tuning_batching
from streamq.models.weights import Model
from streamq.planning.settings import Tuning

_UNLIMITED = 2**62


class ModelTuner:
    def __init__(
        self,
        model: Model,
        tokens: Tokens,
        settings: Tuning,
        layers: Mapping[int, Sequence[ChosenMatrix]],
        cap: int,
        reserve: int,
        threads: int | None,
        spill_folder: Path | None,
    ) -> None:
        """Reads no weights. `cap` is for the whole process, in which the job takes `reserve`."""
        self._settings, self._threads = settings, threads
        # One sequence at a time, so that the cap has no bearing on the result.
        self._forward = ForwardPass(
            model, tokens, _UNLIMITED, largest_batch=1, spill_folder=spill_folder
        )
        self._device = best_device()
        self.warnings: list[str] = []
        try:
            self._forward.batching = tuning_batching(
                self._forward, layers, self._device, cap, reserve
            )
        except SmallCapError as refusal:
            if self._device == CPU:
                raise
            self._device = CPU
            self._forward.batching = tuning_batching(self._forward, layers, CPU, cap, reserve)
            self.warnings.append(
                "Tuning runs on the CPU, since the GPU's libraries do not fit under the memory "
                f"cap. To use the GPU, give --memory {refusal.smallest_mib}MiB."
            )
        self.peak = cap - self._forward.batching.spare

    @torch.no_grad()
    def __call__(self, results: ChosenParts, meter: Meter) -> None:
        """Layers that an earlier run tuned are only run, which brings both streams up to date."""
        if self._threads:
            torch.set_num_threads(self._threads)
        forward, source = self._forward, self._forward.model.checkpoint.source.folder
        matrices = Matrices(source, results, meter, self._settings.iters, self._device)
        reference, inputs = (Stream(*forward.start(matrices.original)) for _ in range(2))
        for layer in forward.layers:
            own = results.layers.get(layer.index, [])
            if layer.index in results.remaining:
                LayerTuner(forward, matrices, layer, reference, inputs).tune(own)
                results.commit(layer.index)
            else:
                forward.advance(layer, matrices.original, *reference)
            if layer.index == results.remaining[-1]:
                return
            with layer.loaded(matrices.as_tuned(own if self._settings.quantized_inputs else [])):
                for batch, calls in enumerate(inputs.calls):
                    inputs.states[batch] = layer(inputs.states[batch], calls[layer.index])
