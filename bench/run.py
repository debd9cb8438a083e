"""Runs the benchmarks and prints the tables in docs/."""

import argparse
import os
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import budgets
import cluster_costs
import codebooks
import compressed_jobs
import cores
import feedback
import full_size
import ggml_kernels
import gguf_jobs
import hub_requests
import jobs
import kernels
import psutil
import quality
import recipes
import releases
import scale
import sources
import streaming_pass
import tuning

# transformers would take our kernels.py for the package of that name.
sys.modules["kernels"] = None

BENCHMARKS = {
    "kernels": kernels.run,
    "jobs": jobs.run,
    "sources": sources.run,
    "recipes": recipes.run,
    "ggml-kernels": ggml_kernels.run,
    "codebook-kernels": ggml_kernels.run_codebooks,
    "gguf": gguf_jobs.run,
    "codebook-jobs": gguf_jobs.run_codebooks,
    "compressed": compressed_jobs.run,
    "budgets": budgets.run,
    "release": releases.run,
    "scale": scale.run,
    "streaming-pass": streaming_pass.run,
    "cluster": cluster_costs.run,
    "cores": cores.run,
    "workers": cores.run_workers,
    "hub": hub_requests.run,
    "feedback-layer": feedback.run_layer,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    resuming = ["quality", "tuning", "codebooks", "feedback", "feedback-peer"]
    names = ", ".join([*BENCHMARKS, "full-size (only if named)", *resuming])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {names}")
    parser.add_argument("--folder", type=Path, default=Path("bench-data"), help="on a real disk")
    parser.add_argument("--keep", type=Path, help="a folder in which the last five resume")
    quality.add_arguments(parser)
    full_size.add_arguments(parser)
    arguments = parser.parse_args()
    benchmarks = BENCHMARKS | {
        "quality": lambda folder: quality.run(folder, arguments),
        "tuning": lambda folder: tuning.run((arguments.keep or folder).absolute() / "tuning"),
        "codebooks": lambda folder: codebooks.run((arguments.keep or folder).absolute() / "iq"),
        "feedback": lambda folder: feedback.run((arguments.keep or folder).absolute() / "gptq"),
        "feedback-peer": lambda folder: feedback.run_peer(
            (arguments.keep or folder).absolute() / "gptq-peer"
        ),
    }
    chosen = arguments.names or list(benchmarks)
    benchmarks["full-size"] = lambda folder: full_size.run(folder, arguments)
    if unknown := set(arguments.names) - benchmarks.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    packages = ", ".join(f"{name} {version(name)}" for name in ("numba", "dask", "mlx", "mlx-lm"))
    memory = psutil.virtual_memory().total / 2**30
    print(f"{psutil.cpu_count()} {platform.machine()} cores, {memory:.0f} GiB; {packages}")
    os.environ["STREAMQ_TEXT_FROM_START"] = "1"  # The docs' figures are of a text's first tokens.
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in chosen:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            benchmarks[name](Path(folder).absolute())


if __name__ == "__main__":
    main()
