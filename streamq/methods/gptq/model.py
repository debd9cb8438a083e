"""Takes the tokens through the model, and rounds each layer as they leave it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from streamq.engine.chosen_parts import ChosenMatrix, ChosenParts
from streamq.engine.stage import KeptWorkspace
from streamq.errors import InputError, StreamqError
from streamq.forward.activation_peaks import ActivationPeaks
from streamq.forward.devices import CPU, GPU_LIBRARIES, best_device, fast_products, torch_threads
from streamq.forward.forward_pass import ForwardPass, Tokens
from streamq.forward.memory import SmallCapError, choose_batching, weight_bytes
from streamq.forward.states import States
from streamq.methods.gptq.context import Context
from streamq.methods.gptq.costs import SCRATCH, costs_of
from streamq.methods.gptq.drift import round_dense_layer
from streamq.methods.gptq.hessian import HessianSum, NotFiniteError
from streamq.methods.gptq.matrices import Matrix
from streamq.methods.gptq.progress import Progress, restore_streams, save_progress
from streamq.methods.gptq.routing import round_routed_layer
from streamq.models.weights import Model, read_values
from streamq.planning.settings import GPTQ
from streamq.sizes import MiB

_UNLIMITED = 2**62
# A batch follows from the model alone, so that the cap has no bearing on the result.
_BATCH_BYTES, _MOST_SEQUENCES = 48 * MiB, 4


class ModelRounder:
    def __init__(
        self,
        model: Model,
        tokens: Tokens,
        layers: Mapping[int, Sequence[ChosenMatrix]],
        cap: int,
        reserve: int,
        cores: int,
        spill_folder: Path | None,
    ) -> None:
        """Reads no weights. `cap` is for the whole process, in which the job takes `reserve`."""
        forward = self._forward = ForwardPass(model, tokens, _UNLIMITED, spill_folder=spill_folder)
        batch = min(max(1, _BATCH_BYTES // forward.needs.working), _MOST_SEQUENCES, len(tokens))
        forward.batches = torch.split(torch.from_numpy(tokens), batch)
        forward.batching = replace(forward.batching, batch=batch, spills=True)
        self.costs, self._cores = costs_of(forward, layers), cores
        # Other GPUs share the host's memory, and cannot be driven from several threads.
        best = best_device()
        self._device = best if best.type == "cuda" else CPU
        self.warnings: list[str] = []
        try:
            self._fit(cap, reserve + GPU_LIBRARIES * (self._device != CPU))
        except SmallCapError as refusal:
            if self._device == CPU:
                raise
            self._device = CPU
            self._fit(cap, reserve)
            self.warnings.append(
                "The pass runs on the CPU, since the GPU's libraries do not fit under the memory "
                f"cap. To use the GPU, give --memory {refusal.smallest_mib}MiB."
            )

    def _fit(self, cap: int, reserve: int) -> None:
        """A layer's weights and activations make way for the tasks that round it."""
        forward, costs = self._forward, self.costs
        running = weight_bytes(forward.layers, forward.ends)
        running += 2 * forward.batching.batch * forward.needs.working
        fixed = reserve + costs.driver + max(running, costs.each_task)
        needs = replace(forward.needs, working=1)
        spare = choose_batching(cap, fixed, needs, len(forward.tokens), 0, 1).spare
        room = spare + max(running, costs.each_task)
        self._tasks_at_once = min(self._cores, room // max(1, costs.each_task))
        self.peak = cap - room + max(running, self._tasks_at_once * costs.each_task)

    def __call__(
        self,
        workspace: KeptWorkspace,
        progress: Progress,
        parts_before: Callable[[int], ChosenParts],
        matrices_of: Callable[[int], list[Matrix]],
        needs_peaks: bool,
        has_cache: bool,
    ) -> tuple[Progress, ChosenParts]:
        with torch.no_grad(), torch_threads(self._cores), fast_products(self._device):
            forward = self._forward
            workspace.fence.folder.remove_tree(workspace.path(SCRATCH))
            states, calls = forward.start(partial(read_values, workspace.source))
            streams = [states, forward.new_states()]
            if not restore_streams(workspace, progress, streams):
                progress = Progress()
            parts, peaks = parts_before(progress.layer), ActivationPeaks()
            peaks.found = progress.peaks
            context = Context(
                workspace,
                parts,
                parts.meter(GPTQ),
                states,
                calls,
                forward.new_states,
                self._device,
                self._cores,
                self._tasks_at_once,
                peaks if needs_peaks else None,
                has_cache,
                progress.unseen,
            )
            try:
                self._run(context, progress, matrices_of, streams.pop() or None)
            except NotFiniteError:
                raise InputError(
                    f"Layer {progress.layer} of {workspace.source.locate()} gets values that are "
                    "NaN or infinite. Check its weights and its config."
                ) from None
            except torch.OutOfMemoryError:
                raise StreamqError(
                    f"Layer {progress.layer} does not fit the GPU's memory. Set "
                    "CUDA_VISIBLE_DEVICES to nothing, and run the same command again: the CPU "
                    "then takes over."
                ) from None
        return progress, parts

    def _run(
        self,
        context: Context,
        progress: Progress,
        matrices_of: Callable[[int], list[Matrix]],
        drifted: States | None,
    ) -> None:
        layers, parts = self._forward.layers, context.parts
        last = max([*parts.layers, len(layers) - 1 if context.peaks else 0])
        shared_at_first = context.calls[0][-1].shared_entries
        for index in range(progress.layer, last + 1):
            if index == len(layers):
                self._round_head(context, matrices_of(index))
            elif layers[index].experts:
                drifted = None
                progress.tokens[index] = round_routed_layer(
                    context, layers[index], matrices_of(index)
                )
            else:
                drifted = round_dense_layer(context, layers[index], matrices_of(index), drifted)
            if index in parts.layers:
                parts.commit(index)
            progress.layer, progress.below = index + 1, parts.last_record
            progress.is_finished = index == last
            if progress.is_finished:
                save_progress(context.workspace, progress, [])
            # Once a layer has left its keys for later ones, hidden states are not enough to resume.
            elif context.calls[0][-1].shared_entries == shared_at_first:
                streams = [context.states, drifted] if drifted else [context.states]
                save_progress(context.workspace, progress, streams)

    def _round_head(self, context: Context, matrices: Sequence[Matrix]) -> None:
        self._forward.finish(context.original, context.states)
        total = HessianSum(self._forward.ends.head.shape[1], self._device)
        for inputs in context.states:
            total.add(inputs.to(self._device))
        context.round(matrices, total.finish())
