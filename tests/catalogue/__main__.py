"""Takes a stand-in for each published model to each runtime. Fails if an output fails there."""

import argparse
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import transformers
from support import current_llama_cpp

from catalogue import table
from catalogue.checking import TARGETS, StandIn, State, plan_at_full_size, settle_in_vllm
from catalogue.stand_ins import published


def check(folder, runtimes, full_size, name):
    model = StandIn(folder / name, name)
    verdicts = [verdict for runtime in runtimes for verdict in model.check(runtime)]
    if full_size:
        plan_at_full_size(folder / name / "full", verdicts)
    return verdicts


def check_all(folder, names, runtimes, full_size, processes):
    verdicts = []
    # Forked, so that the runtimes are imported once.
    with ProcessPoolExecutor(processes, get_context("fork")) as pool:
        for own in pool.map(partial(check, folder, runtimes, full_size), names):
            show(verdict for verdict in own if verdict.state)
            verdicts += own
    show(settle_in_vllm(verdicts))
    return verdicts


def show(verdicts):
    for verdict in verdicts:
        print(verdict, flush=True)


def main():
    parser = argparse.ArgumentParser("scripts/catalogue", description=__doc__)
    parser.add_argument("models", nargs="*", default=["*"], help="globs, such as 'Qwen3.5*'")
    parser.add_argument("--to", action="append", choices=dict.fromkeys(TARGETS.values()))
    parser.add_argument("--runtime", action="append", choices=TARGETS)
    parser.add_argument("--tiny", action="store_true", help="plan nothing at full size")
    parser.add_argument("--processes", type=int, default=2, help="each takes up to 3 GB")
    parser.add_argument("--keep", type=Path, help="a new folder for the stand-ins and outputs")
    given = parser.parse_args()
    names = [name for name in published() if any(fnmatch(name, glob) for glob in given.models)]
    runtimes = [r for r in given.runtime or TARGETS if not given.to or TARGETS[r] in given.to]
    if not names:
        parser.error("no such config in the folder that STREAMQ_TEST_PUBLISHED names")
    if not runtimes:
        parser.error("that runtime does not load that target")
    if "vLLM" in runtimes and not Path(os.environ.get("STREAMQ_TEST_VLLM", "")).is_file():
        parser.error("STREAMQ_TEST_VLLM must name a Python that has vLLM")
    current_llama_cpp.put_on_path()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        verdicts = check_all(folder, names, runtimes, not given.tiny, given.processes)
    faults = [verdict for verdict in verdicts if verdict.state is State.FAULT]
    print(f"\n{len(faults)} faults in {len(verdicts)} pairs", *faults, sep="\n")
    if not (faults or given.tiny):
        table.write(verdicts)
    return bool(faults)


sys.exit(main())
