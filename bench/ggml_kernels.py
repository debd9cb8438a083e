"""Encoders against ggml_quantize_chunk, on one thread each, on weights of a real model."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tables import print_table

from streamq.codecs.ggml import GgmlCodec

TESTS = Path(__file__).parent.parent / "tests"
sys.path += [str(TESTS), str(TESTS / "runtimes")]

from ggml_library import ggml_decode, ggml_encode  # noqa: E402
from granite_samples import granite_samples  # noqa: E402
from support.ggml_numbers import CODEBOOK_CODECS, SCALAR_CODECS, heavy_tailed  # noqa: E402

ROWS = 512  # Of each of 19 tensors.
ROUNDS = 3


def best_seconds(*contenders: Callable[[], object]) -> list[float]:
    """They take turns, so that noise hits all alike."""
    best = [float("inf")] * len(contenders)
    for _ in range(ROUNDS):
        for number, contender in enumerate(contenders):
            started = time.thread_time()
            contender()
            best[number] = min(best[number], time.thread_time() - started)
    return best


def race(codec: GgmlCodec, values: np.ndarray, importance: np.ndarray | None) -> list[float]:
    """Our seconds, ggml's, and the ratio of squared errors. ggml gets its float32 for free."""
    data, wide = values.ravel().view(np.uint8), values.astype(np.float32)
    ours, theirs = np.zeros((2, values.size // codec.block * codec.block_bytes), np.uint8)

    def encode() -> object:
        if importance is None:
            return codec.encode(data, "BF16", [ours])
        return codec.encode_weighted(data, "BF16", [ours], importance)

    seconds = best_seconds(encode, lambda: ggml_encode(codec, wide, importance, theirs))
    weights = 1 if importance is None else importance
    our_error, their_error = (
        (np.square(ggml_decode(codec, packed).reshape(wide.shape) - wide) * weights).sum()
        for packed in (ours, theirs)
    )
    return [*seconds, our_error / their_error]


def compare(matrices: list[np.ndarray], codec: GgmlCodec, weighted: bool) -> list[object]:
    results = [
        race(codec, values, heavy_tailed(values.shape[1], seed) if weighted else None)
        for seed, values in enumerate(matrices)
    ]
    our_seconds, their_seconds, errors = np.transpose(results)
    millions = sum(values.size for values in matrices) / 1e6
    ours, peer = millions / our_seconds.sum(), millions / their_seconds.sum()
    speeds = f"{ours:,.0f}", f"{peer:,.1f}", f"{ours / peer:.1f}"
    imatrix = "log-normal" if weighted else "none"
    return [codec.type_name, imatrix, *speeds, f"{errors.mean():.3f}", f"{errors.max():.3f}"]


def run(_folder: Path) -> None:
    _table([(codec, weighted) for codec in SCALAR_CODECS for weighted in (False, True)])


def run_codebooks(_folder: Path) -> None:
    _table([(codec, True) for codec in CODEBOOK_CODECS])  # ggml aborts without importance.


def _table(cases: list[tuple[GgmlCodec, bool]]) -> None:
    matrices = [values for some in granite_samples(ROWS).values() for values in some]
    heading = ["Type", "Importance", "streamq, M weights/s", "ggml", "Speed-up"]
    heading += ["Error over ggml's", "On the worst tensor"]
    print_table(heading, [compare(matrices, *case) for case in cases])


if __name__ == "__main__":
    run(Path())
