"""Takes stand-ins to each target and on to its runtimes, and judges what comes of it."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import numpy as np
from support.vllm_verdicts import value_errors, vllm_verdicts

import streamq
from catalogue import runtimes
from catalogue.runtimes import NoSuchModelError
from catalogue.stand_ins import write_stand_in

# The usual job shows that an output loads. Its rounding would hide a wrong layout, which the job
# of 8 bits shows.
JOBS = {
    "mlx": ({}, {"bits": 8}),
    "gguf": ({"recipe": "Q4_K_M"}, {"recipe": "Q8_0"}),
    "compressed-tensors": ({"recipe": "W4A16"}, {"recipe": "W8A16"}),
}
TOLERANCES = (0.8, 0.06)  # For each of the two jobs. Unrelated logits are 1.4 apart.
LATE_TOLERANCE = 0.25  # For 8 bits, on the last quarter: past every window and indexer's limit.
MISPLACED = 0.5  # Of a parameter's values in vLLM. Rounding to 4 bits stays far below it.
TARGETS = {
    "mlx-lm": "mlx",
    "llama.cpp": "gguf",
    "transformers": "compressed-tensors",
    "vLLM": "compressed-tensors",
}
_LOGITS = {
    "mlx-lm": runtimes.mlx_lm_logits,
    "mlx-vlm": runtimes.mlx_vlm_logits,
    "llama.cpp": runtimes.llama_cpp_logits,
    "transformers": runtimes.transformers_logits,
}
_RULES_OUT = r"{}(?: [\d.]+)?[^.]*?(cannot|can fail to|will not|does not) (load|run)"
_DIFFERS = "results (can )?differ"
# A stand-in is sound, so no true reason for refusing it reads like this.
_BLAME = "does not match|cannot be used|is missing|Restore the|Check that"


class State(StrEnum):
    AGREES = "agrees"  # With transformers' logits for the source.
    LOADS = "loads"  # Nothing computed, or transformers lacks the family.
    DIFFERS = "differs"  # As the plan warned.
    RULED_OUT = "ruled out"  # The plan warned that this runtime would not load it.
    REFUSED = "refused"
    ABSENT = "absent"  # From the runtime.
    FAULT = "FAULT"


@dataclass
class Verdict:
    model: str
    runtime: str
    chosen: bool = False  # With --runtime, as the plan advised.
    state: State | None = None
    detail: str = ""
    share: float | None = None  # Of the weights that are quantized.
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outputs: list[Path] = field(default_factory=list)
    plain: Path | None = None  # The source's values, unquantized.

    @property
    def target(self):
        return TARGETS[self.column]

    @property
    def column(self):
        return self.runtime.replace("mlx-vlm", "mlx-lm")

    def __str__(self):
        chosen = " with --runtime" * self.chosen
        share = f" {self.share:.1%}" if self.share is not None else ""
        return f"{self.model} in {self.runtime}{chosen}: {self.state}{share} {self.detail}".strip()

    @property
    def options(self):
        chosen = {"runtime": self.runtime.lower()} if self.chosen else {}
        return [{"to": self.target, **job, **chosen} for job in JOBS[self.target]]

    def settle(self, state, detail=""):
        if isinstance(detail, Exception):
            detail = f"{type(detail).__name__}: {detail}"
        self.state, self.detail = state, " ".join(detail.split())[:600]
        return self

    def refuse(self, reason):
        others = (name for name, target in TARGETS.items() if target != self.target)
        foreign = "|".join(re.escape(name) for name in others if name != "transformers")
        if re.search(f"{_BLAME}|{foreign}", reason):
            return self.settle(State.FAULT, f"refused for a wrong reason: {reason}")
        return self.settle(State.REFUSED, reason)

    def fail_to_load(self, error):
        """Only a target with two runtimes may finish with an output that one does not load."""
        if list(TARGETS.values()).count(self.target) > 1:
            if isinstance(error, NoSuchModelError):
                return self.settle(State.ABSENT)
            if not self.chosen and (warning := self.warning(_RULES_OUT.format(self.runtime))):
                return self.settle(State.RULED_OUT, warning)
        return self.settle(State.FAULT, error)

    def warning(self, pattern):
        return next((warning for warning in self.warnings if re.search(pattern, warning)), None)


def distance(found, expected):
    """The median over the tokens: rounding sends a few of them to other experts."""
    errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return float(np.median(errors))


class StandIn:
    def __init__(self, folder, name):
        self.folder, self.name, self.outputs = folder, name, {}
        self.source = write_stand_in(folder / "source", name)
        self.tokens = runtimes.tokens_of(self.source)
        assert self.tokens.size > 128
        self.plain = write_stand_in(folder / "plain", name, plain=True)

    @cached_property
    def logits(self):
        with suppress(NoSuchModelError):
            return runtimes.reference_logits(self.plain, self.tokens)

    def check(self, runtime):
        """A verdict for vLLM is left open, for `settle_in_vllm`."""
        verdict = self._judge(Verdict(self.name, runtime, plain=self.plain))
        yield verdict
        choice = runtime.replace("mlx-lm", "mlx-vlm")
        if any(f"--runtime {choice.lower()}" in text for text in verdict.warnings + verdict.notes):
            yield self._judge(Verdict(self.name, choice, chosen=True, plain=self.plain))

    def _judge(self, verdict):
        try:
            plan = streamq.plan(self.source, **verdict.options[0])
        except streamq.InputError as error:
            return verdict.refuse(str(error).replace(f"{self.source}/", ""))
        verdict.warnings, verdict.notes = plan.warnings, plan.notes
        if any("runs in mlx-vlm" in note for note in plan.notes):
            verdict.runtime = "mlx-vlm"
        try:
            verdict.outputs = [self._output(options) for options in verdict.options]
        except Exception as error:
            return verdict.settle(State.FAULT, f"after the plan: {error!r}")
        return verdict if verdict.runtime == "vLLM" else self.run(verdict)

    def _output(self, options):
        name = "-".join(map(str, options.values())) + ".gguf" * (options["to"] == "gguf")
        if name not in self.outputs:
            self.outputs[name] = streamq.quantize(self.source, self.folder / name, **options)
        return self.folder / name

    def run(self, verdict):
        try:
            found = [_LOGITS[verdict.runtime](output, self.tokens) for output in verdict.outputs]
        except Exception as error:
            return verdict.fail_to_load(error)
        # Without transformers, the two jobs must at least agree with each other.
        expected = found[-1] if self.logits is None else self.logits
        distances = [distance(logits, expected) for logits in found]
        last = np.s_[..., -(self.tokens.size // 4) :, :]
        late = distance(found[-1][last], expected[last])
        detail = " ".join(f"{each:.3f}" for each in (*distances, late))
        if all(np.less(distances, TOLERANCES)) and late < LATE_TOLERANCE:
            return verdict.settle(State.LOADS if self.logits is None else State.AGREES, detail)
        if (warning := verdict.warning(_DIFFERS)) and all(np.less(distances, TOLERANCES[0])):
            return verdict.settle(State.DIFFERS, f"{detail} {warning}")
        return verdict.settle(State.FAULT, f"its logits are off by {detail}")


def settle_in_vllm(verdicts):
    """Returns those that were open. One process serves them all."""
    waiting = [verdict for verdict in verdicts if verdict.state is None]
    folders = [*dict.fromkeys(f for each in waiting for f in (each.outputs[0], each.plain))]
    found = dict(zip(folders, folders and vllm_verdicts(folders, "--sketches"), strict=True))
    for verdict in waiting:
        output, source = found[verdict.outputs[0]], found[verdict.plain]
        if source["unbuilt"] and output["unbuilt"]:
            verdict.settle(State.ABSENT, source["unbuilt"])
        elif error := runtimes.vllm_error(output):
            verdict.fail_to_load(error)
        elif not source["loads"]:
            verdict.settle(State.LOADS)
        else:
            name, worst = max(value_errors(output, source).items(), key=lambda each: each[1])
            verdict.settle(State.LOADS if worst < MISPLACED else State.FAULT, f"{worst:.3f} {name}")
    return waiting


def plan_at_full_size(folder, verdicts):
    """Of one model. Finds the true shares, and refusals that the tiny model does not meet."""
    source, plans = write_stand_in(folder, verdicts[0].model, full=True), {}
    for verdict in verdicts:
        if verdict.state is State.REFUSED:
            continue
        options = verdict.options[0]
        try:
            plan = plans[str(options)] = plans.get(str(options)) or streamq.plan(source, **options)
            verdict.share = plan.quantized_share
        except streamq.InputError as error:
            verdict.settle(State.FAULT, f"refused only at full size: {error}")
    shutil.rmtree(source)
