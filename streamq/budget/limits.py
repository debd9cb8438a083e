"""What --size and --bpw count."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from typing import ClassVar

from streamq.checkpoints.packings.packing import stored_parts
from streamq.containers.checksums import checksum
from streamq.engine.manifest_records import build_manifest
from streamq.engine.state.manifest import FileRecord
from streamq.engine.state.receipt import Receipt, Receipts
from streamq.errors import InputError
from streamq.models.peak_names import KEY_PROJECTIONS
from streamq.planning.plan import Plan
from streamq.sizes import format_size, parse_size

_NUMBER = re.compile(r"\d{1,3}(\.\d{0,20})?|\.\d{1,20}")
_LONGEST_ERROR = len("0.0000123456")
_LONGEST_SCALE = len(',"global_scale":0.000012345678901234567')


@dataclass(frozen=True)
class Limit(ABC):
    option: ClassVar[str]
    counts_headers: ClassVar[bool]
    group_size: int | None  # The only one to choose, if the user names one.

    @abstractmethod
    def allowed(self, plan: Plan) -> int:
        """In bytes, as `counted` has them."""

    @abstractmethod
    def counted(self, plan: Plan) -> int: ...

    @abstractmethod
    def tightest_for(self, plan: Plan) -> str:
        """The tightest option of this kind that the plan meets."""


@dataclass(frozen=True)
class SizeLimit(Limit):
    """On all files of the output together."""

    option, counts_headers = "--size", True
    size: int

    def allowed(self, plan: Plan) -> int:
        return self.size

    def counted(self, plan: Plan) -> int:
        return plan.output_bytes + _longest_manifest(plan)

    def tightest_for(self, plan: Plan) -> str:
        size = self.counted(plan)
        return f"--size {size} ({format_size(size)})"


@dataclass(frozen=True)
class WidthLimit(Limit):
    """On the bits per weight that a plan reports."""

    option, counts_headers = "--bpw", False
    bits: Fraction

    def allowed(self, plan: Plan) -> int:
        return self.bits * _weights(plan) // 8

    def counted(self, plan: Plan) -> int:
        return sum(tensor.size for tensor in plan.layout.tensors)

    def tightest_for(self, plan: Plan) -> str:
        thousandths = math.ceil(Fraction(8000 * self.counted(plan), max(1, _weights(plan))))
        return f"--bpw {thousandths / 1000:g}"


def limit_from(size: int | str | None, bpw: float | str | None, group_size: int | None) -> Limit:
    if size is not None and bpw is not None:
        raise InputError("--size and --bpw are two ways to give one budget. Leave out one.")
    if size is not None:
        return SizeLimit(group_size, parse_size(size, "--size"))
    if not _NUMBER.fullmatch(text := str(bpw).strip()) or not Fraction(text):
        raise InputError(f"--bpw {bpw!r} is not a number of bits per weight. Write it like 3.7.")
    return WidthLimit(group_size, Fraction(text))


def _weights(plan: Plan) -> int:
    return sum(math.prod(tensor.shape) for tensor in plan.layout.tensors)


def _longest_manifest(plan: Plan) -> int:
    """Only the digits of its measured numbers are unknown before the job."""
    layout, any_sum = plan.layout, checksum(b"")
    sources = [len(stored_parts(stored)) for stored in plan.model.checkpoint.tensors.values()]
    read, receipts = (any_sum,) * max(sources), Receipts()
    for index, tensor in enumerate(layout.tensors):
        for number in layout.numbers(index):
            receipts[number] = Receipt(number, 0, read, (any_sum,) * len(tensor.parts), 0.0, 0.0)
    sizes = plan.side_files | {name: len(data) for name, data in plan.files.generated.items()}
    files = [
        *(FileRecord(f.name, f.size, any_sum, len(f.header)) for f in plan.files.weights),
        *(FileRecord(name, size, any_sum) for name, size in sizes.items()),
    ]
    experts = sum(d.tensor.shape[0] for d in plan.decisions if d.tensor.stacked)
    errors = 2 * (1 + len(sources) + len(layout.tensors)) + experts
    return (
        len(build_manifest(plan, receipts, files))
        + errors * (_LONGEST_ERROR - len("0.0"))
        + _most_scales(plan) * _LONGEST_SCALE
    )


def _most_scales(plan: Plan) -> int:
    """Those that the manifest gains once they are measured."""
    inputs = sum(decision.codec.has_input_scale for decision in plan.decisions)
    names = (d.tensor.name.removesuffix(".weight").rpartition(".")[2] for d in plan.decisions)
    caches = sum(name in KEY_PROJECTIONS for name in names) if plan.settings.kv_cache else 0
    return sum(map(len, plan.scale_groups)) + inputs + 2 * caches
