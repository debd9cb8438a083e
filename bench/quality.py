"""KL divergence from the source: the search beside plain rounding, and each format beside its peer.

The first half of STREAMQ_BENCH_TEXT calibrates, and the second evaluates.
"""

import argparse
import math
import os
import platform
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import quality_jobs as jobs
from quality_jobs import Job, ours
from quality_results import Bench, Result, Trial
from tables import print_table

SMOL, GRANITE, HELD_OUT = "SmolLM2-135M", "Granite", "SmolLM2-360M"
MODELS = {
    SMOL: "HuggingFaceTB/SmolLM2-135M-Instruct",
    GRANITE: "ibm-granite/granite-3.1-1b-a400m-instruct",
    HELD_OUT: "HuggingFaceTB/SmolLM2-360M-Instruct",  # Nothing is tuned on it.
}
SECTIONS, SIDES = ("search", "formats"), ("streamq", "peers")
LONG, SHORT = 8192, 2048
_TEXT = "STREAMQ_BENCH_TEXT"
_EQUAL_SIZE = 0.005


class Row(NamedTuple):
    label: str
    trial: Trial
    base: Job
    no_data: Job
    calibrated: Job | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("quality")
    group.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    group.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    group.add_argument(
        "--sides", nargs="*", choices=SIDES, default=SIDES, help="whose outputs to measure"
    )
    group.add_argument("--tokens", type=int, default=LONG, help="the most, for a quick trial")


def search_rows(model: str, long: Trial, short: Trial, code: Trial) -> Iterator[Row]:
    def row(label: str, trial: Trial, calibrated: bool = False, **options: object) -> Row:
        with_data = ours(calibrated=True, **options) if calibrated else None
        return Row(label, trial, ours(method="rtn", **options), ours(**options), with_data)

    linear = {"rule": "embed_tokens=copy"}
    if model == HELD_OUT:
        yield row("4 bits", short, **linear)
        return
    yield row("4 bits", long, calibrated=True, **linear)
    yield row("4 bits, on code", code, **linear)
    yield row("4 bits, embedding too", short)
    for bits in (3, 6):
        yield row(f"{bits} bits", short, bits=bits, **linear)


def format_rows(model: str, trial: Trial) -> Iterator[Row]:
    def row(label: str, peer: Job, **options: object) -> Row:
        return Row(label, trial, peer, ours(**options), ours(calibrated=True, **options))

    if model == HELD_OUT:
        return
    if model == GRANITE:  # mlx-lm's model of this family asks for these widths.
        rules = tuple(f"{name}=affine-8-g64" for name in ("router.layer", "o_proj", "down_proj"))
        yield row("MLX, 4 and 8 bits", jobs.mlx_lm(), rule=rules)
    else:
        yield row("MLX, 4 bits", jobs.mlx_lm())
    for preset in ("Q4_K_M", "Q3_K_M"):
        yield row(preset, jobs.llama_quantize(preset), recipe=preset)
    part = ", attention only" if model == GRANITE else ""
    size = 64 if model == SMOL else 128  # Its rows are 576 long.
    peer = jobs.model_free_ptq("W4A16", size)
    yield row(f"W4A16, group {size}{part}", peer, recipe="W4A16", group_size=size)
    yield row(f"NVFP4{part}", jobs.model_free_ptq("NVFP4A16", 16), recipe="NVFP4A16")
    yield row(f"MXFP4{part}", jobs.model_free_ptq("MXFP4A16", 32), recipe="MXFP4A16")
    if model == SMOL:  # auto-round leaves a third of Granite's expert weights alone.
        yield row("MXFP4, AutoRound", jobs.auto_round("MXFP4"), recipe="MXFP4", to="auto-round")


def run(folder: Path, arguments: argparse.Namespace) -> None:
    if _TEXT not in os.environ:
        print(f"Skipped: {_TEXT} does not name a file of English text.")
        return
    text = Path(os.environ[_TEXT]).read_text(encoding="utf-8")
    first, second = text[: len(text) // 2], text[len(text) // 2 :]
    python = Path(argparse.__file__).read_text(encoding="utf-8")
    long, short, code = (
        Trial(own, min(tokens, arguments.tokens))
        for own, tokens in (
            (second, LONG),
            (second, SHORT),
            (python[python.index("\nimport") :], SHORT),
        )
    )
    tables: dict[str, list[tuple[str, Bench, Row]]] = {name: [] for name in arguments.sections}
    work: dict[Bench, list[Row]] = defaultdict(list)
    for model in arguments.models:
        bench = Bench(MODELS[model], arguments.keep or folder, folder, first, arguments.tokens)
        rows = {
            "search": search_rows(model, long, short, code),
            "formats": format_rows(model, short),
        }
        for section, table in tables.items():
            for row in rows[section]:
                table.append((model, bench, row))
                work[bench].append(row)
    for wait in (False, True):
        for bench, own in work.items():
            _measure(bench, own, arguments.sides, wait)
    print(
        f"Calibration takes {bench.calibration.tokens:,} tokens. Code is argparse.py of Python "
        f"{platform.python_version()}. Each ± is a standard error over sequences of 512 tokens."
    )
    for section, table in tables.items():
        print()
        (_print_search if section == "search" else _print_formats)(table)


def _measure(bench: Bench, rows: list[Row], sides: list[str], wait: bool) -> None:
    """Each output is made once, however many rows it serves."""
    found: dict[str, Job] = {}
    trials: dict[str, dict[Trial, None]] = defaultdict(dict)
    for row in rows:
        for job in filter(None, (row.base, row.no_data, row.calibrated)):
            found[job.name], trials[job.name][row.trial] = job, None
    for name, job in found.items():
        if job.needs and job.needs not in os.environ:
            if not wait:
                print(f"Without {name}: {job.needs} is not set.")
        elif SIDES[bool(job.peer)] in sides:
            bench.measure(job, list(trials[name]), wait)
    bench.forget_references()


def _print_search(table: list[tuple[str, Bench, Row]]) -> None:
    print("MLX's affine codec in groups of 64, for the linear layers.\n")
    print_table(
        ["Model", "Case", "Tokens", "`rtn`", "Search", "Ratio", "Calibrated", "Ratio"],
        (
            [model, row.label, f"{row.trial.tokens:,}", *_cells(bench, row)]
            for model, bench, row in table
        ),
    )


def _print_formats(table: list[tuple[str, Bench, Row]]) -> None:
    tokens = {row.trial.tokens for _, _, row in table}
    print(f"Weights only, on {max(tokens, default=0):,} tokens. Ratios are to the other tool.\n")
    print_table(
        [
            "Model",
            "Format",
            "MB",
            "Other tool",
            "Its KL",
            "streamq",
            "Ratio",
            "Calibrated",
            "Ratio",
        ],
        (
            [model, row.label, _size(bench, row), row.base.peer, *_cells(bench, row)]
            for model, bench, row in table
        ),
    )


def _size(bench: Bench, row: Row) -> str:
    theirs, own = (bench.result(job, row.trial) for job in (row.base, row.no_data))
    return f"{either.weight_bytes / 1e6:,.1f}" if (either := own or theirs) else ""


def _cells(bench: Bench, row: Row) -> Iterator[str]:
    base = bench.result(row.base, row.trial)
    yield _divergence(base)
    for job in (row.no_data, row.calibrated):
        result = job and bench.result(job, row.trial)
        if result and base and abs(result.weight_bytes / base.weight_bytes - 1) > _EQUAL_SIZE:
            raise RuntimeError(f"{row.label}: the sizes differ")
        yield _divergence(result)
        yield _share(result, base) if result and base else ""


def _divergence(result: Result | None) -> str:
    if not result:
        return ""
    return f"{result.divergence:.4f}" + (f" ± {e:.4f}" if (e := result.standard_error) else "")


def _share(result: Result, base: Result) -> str:
    """Both were measured on the same sequences, so much of their error cancels."""
    share = result.divergence / base.divergence
    rests = [a - share * b for a, b in zip(result.by_sequence, base.by_sequence, strict=True)]
    if len(rests) < 2:
        return f"{share:.2f}"
    return f"{share:.2f} ± {statistics.stdev(rests) / math.sqrt(len(rests)) / base.divergence:.2f}"
