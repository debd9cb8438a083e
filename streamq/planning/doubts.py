"""What any target's output may lack: a test of its model type, a part, or quantized weights."""

import math
from collections import Counter
from collections.abc import Iterator

from streamq.checkpoints.side_files import MODULES
from streamq.codecs import CODECS
from streamq.errors import InputError
from streamq.families.tested import untested_type
from streamq.planning.decisions import Outline
from streamq.targets import TARGETS

_LEAST_SHARE = 0.1


def doubts(outline: Outline) -> Iterator[str]:
    """--strict does not mind them, since the output may well be what was wanted."""
    target, checkpoint = TARGETS[outline.settings.to], outline.model.checkpoint
    yield from target.doubts(outline.model, outline.decisions)
    if target.tested_as and (name := untested_type(checkpoint, target.tested_as)):
        yield (
            f"The model type {name:.60} is untested with --to {target.name}, so streamq goes by "
            "the names and shapes of its tensors. Check the output in its runtime."
        )
    if shortfall := _shortfall(outline):
        yield shortfall


def missing_modules(outline: Outline) -> Iterator[str]:
    if TARGETS[outline.settings.to].copies_side_files:
        for gap in outline.model.checkpoint.module_gaps:
            yield (
                f"sentence-transformers will not load the output by its {MODULES}: {gap}. Mend "
                "the source, or copy that part by hand."
            )


def _shortfall(outline: Outline) -> str | None:
    """Where nothing that the user gave asks for that."""
    if not _asks_for_all(outline):
        return None
    sizes: Counter[tuple[bool, str]] = Counter()
    for decision in outline.decisions:
        sizes[decision.codec.quantizes, decision.reason] += math.prod(decision.tensor.shape)
    share = sum(size for (is_packed, _), size in sizes.items() if is_packed) / max(1, sizes.total())
    if share >= _LEAST_SHARE:
        return None
    reason = next(reason for (is_packed, reason), _ in sizes.most_common() if not is_packed)
    amount = f"only {share:.2%}" if share else "none"
    return f"This job quantizes {amount} of the weights. For most of them: {reason}."


def is_idle(outline: Outline) -> bool:
    return not any(d.codec.quantizes for d in outline.decisions) and _asks_for_all(outline)


def idle_job(outline: Outline) -> InputError:
    return InputError(
        f"{outline.model.checkpoint.source.locate()}, with --to {outline.settings.to}: "
        f"{_shortfall(outline)} Choose another target or codec, or give --bits 16 for a plain copy."
    )


def _asks_for_all(outline: Outline) -> bool:
    """Not if an option, a recipe or a source's own codes leave weights alone on purpose."""
    settings = outline.settings
    target = TARGETS[settings.to]
    # Bare tensors may well hold no matrix, and GGUF takes only families that it can quantize.
    if not (target.quantizes and target.copies_side_files) or settings.bits == 16:
        return False
    if settings.repack and any(decision.is_repack for decision in outline.decisions):
        return False
    named = (c for r in settings.recipes for c in (r.default, *(rule.codec for rule in r.rules)))
    return all(CODECS[codec].quantizes for codec in named if codec)
