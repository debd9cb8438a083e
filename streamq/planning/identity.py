"""What a plan's fingerprint covers, in parts, so that a refusal can name what changed."""

import json
from typing import TYPE_CHECKING

import msgspec

from streamq.checkpoints.packings.as_affine import MOVES_INTEGERS
from streamq.checkpoints.packings.packing import PackedTensor
from streamq.checkpoints.side_files import CONFIG
from streamq.codecs.affine import Centered
from streamq.containers.checksums import checksum, combined_checksum
from streamq.importance import coverage
from streamq.planning import tuning

if TYPE_CHECKING:
    from streamq.planning.plan import Plan


def identity_of(plan: "Plan") -> dict[str, str]:
    checkpoint = plan.model.checkpoint
    tensors = [(name, t.dtype, t.shape) for name, t in sorted(checkpoint.tensors.items())]
    codecs = sorted({(d.codec.name, d.codec.version) for d in plan.decisions})
    config = plan.model.config.values if plan.model.config else {}
    is_estimated = plan.importance.estimated_from is not None
    packings = sorted(
        (name, repr(t.packing), [part.dtype for part in t.parts])
        for name, t in checkpoint.tensors.items()
        if isinstance(t, PackedTensor)
    )
    moves_integers = any(
        isinstance(own := d.tensor.source_codec, Centered) and d.is_repack and d.codec != own
        for d in plan.decisions
    )
    return {
        **plan.settings.as_options(),
        **({"the way the source is quantized": digest(packings)} if packings else {}),
        **({MOVES_INTEGERS: "1"} if moves_integers else {}),
        "the source's tensor names, dtypes or shapes": digest(tensors),
        f"the source's {CONFIG}": checksum(
            json.dumps({**config, "_name_or_path": None}, sort_keys=True).encode()
        ),
        "the source's side files": digest(sorted(plan.side_files.items())),
        **{f"the version of codec {name}": str(version) for name, version in codecs},
        **{f"the version of search {name}": str(v) for name, v in plan.searches.items()},
        **({"the version of the estimate": str(coverage.VERSION)} if is_estimated else {}),
        **({"the version of tuning": str(tuning.VERSION)} if plan.tuned else {}),
        "the output's layout": combined_checksum(
            [digest(plan.layout.tensors), *map(checksum, plan.files.generated.values())]
        ),
        **_headers_identity(plan),
    }


def _headers_identity(plan: "Plan") -> dict[str, str]:
    """Where there is no config, the headers hold what it and the side files would."""
    if plan.file_names:
        return {}
    headers = combined_checksum(checksum(file.header) for file in plan.files.weights)
    return {"the output's metadata or tokenizer": headers}


def digest(value: object) -> str:
    return checksum(msgspec.json.encode(value))
