"""Finds which of a source's tensors a finished output still holds as they are now."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from streamq.checkpoints.packings.packing import stored_parts
from streamq.checkpoints.side_files import CONFIG
from streamq.containers.folder import Folder, Span
from streamq.engine.audit.comparison import agrees, measure_pieces
from streamq.engine.conversion import Conversion
from streamq.engine.known_sources import Origin
from streamq.engine.makers import Piece, Slot
from streamq.engine.manifest_records import source_checksums
from streamq.engine.runners.runner import Runner
from streamq.engine.stores.finished import Finished
from streamq.planning.layout import OutputTensor

# The checksums of the source's bytes, which several outputs then need not all read.
Hashes = dict[Span, str | None]


def has_other_config(old: Finished, origin: Origin, work: Conversion) -> bool:
    key = f"the source's {CONFIG}"
    is_same = old.manifest.identity.get(key) == work.identity[key]
    return not is_same and origin.config != work.origin().config


def unchanged_tensors(
    old: Finished,
    origin: Origin,
    kept_in: Callable[[], Folder],
    work: Conversion,
    runner: Runner,
    hashes: Hashes,
) -> set[str]:
    """It reads only files that may have changed, unless the config has."""
    changed = _laid_out_otherwise(old, work)
    changed |= _of_other_values(old, origin, work, runner, hashes, changed)
    if has_other_config(old, origin, work):
        changed |= _meaning_otherwise(old, kept_in(), work, runner, changed)
    return {weight.stored.name for _, weight, _ in work.plan.pieces_by_weight()} - changed


def _kind(tensor: OutputTensor) -> object:
    return tensor.codec, tensor.dtype, tensor.shape, tensor.piece_shape


def _laid_out_otherwise(old: Finished, work: Conversion) -> set[str]:
    manifest, changed = old.manifest, set()
    outputs = {output.name: _kind(output) for output in manifest.outputs}
    records = {record.name: record for record in manifest.tensors}
    kinds = {tensor.name: _kind(tensor) for tensor in work.layout.tensors}
    for decision, weight, _ in work.plan.pieces_by_weight():
        name, codec = decision.tensor.name, decision.codec
        if (
            outputs.get(name) != kinds[name]
            or manifest.codecs[codec.name].version != codec.version
            or any(
                not (record := records.get(part.name))
                or (record.dtype, record.shape) != (part.dtype, part.shape)
                or not (record.checksum and (weight.is_copy or name in record.outputs))
                for part in stored_parts(weight.stored)
            )
        ):
            changed.add(weight.stored.name)
    return changed


def _of_other_values(
    old: Finished, origin: Origin, work: Conversion, runner: Runner, hashes: Hashes, skip: set[str]
) -> set[str]:
    same_files = {
        n for n, stamp in work.origin().stamps.items() if stamp and stamp == origin.stamps.get(n)
    }
    # A new config may tie a head to the embedding, which it then has to equal.
    may_tie = has_other_config(old, origin, work)
    suspects = [
        (weight, numbers)
        for _, weight, numbers in work.plan.pieces_by_weight()
        if weight.stored.name not in skip and not weight.is_copy
        if (may_tie and weight.twin)
        or any(
            p.file not in same_files
            for t in (weight.stored, weight.twin)
            if t
            for p in stored_parts(t)
        )
    ]
    spans = {n: work.recipe_for(n)[0] for _, numbers in suspects for n in numbers}
    unread = [
        n for n in work.reading_order() if n in spans and any(s not in hashes for s in spans[n])
    ]
    runner.hash_pieces(
        runner.meter("checking the source", sum(s.size for n in unread for s in spans[n])),
        work.source,
        ((number, spans[number]) for number in unread),
        lambda number, found: hashes.update(zip(spans[number], found, strict=True)),
    )

    def read(number: int) -> Sequence[str | None]:
        return [hashes[span] for span in spans[number]]

    found = source_checksums(work.plan, read, {weight.stored.name for weight, _ in suspects})
    recorded = {record.name: record.checksum for record in old.manifest.tensors}
    return {
        weight.stored.name
        for weight, numbers in suspects
        if any(found[part.name] != recorded[part.name] for part in stored_parts(weight.stored))
        or (weight.twin and not all(work.equals_twin(n, read(n)) for n in numbers))
    }


def _meaning_otherwise(
    old: Finished, kept_in: Folder, work: Conversion, runner: Runner, skip: set[str]
) -> set[str]:
    """A config can reorder or shift a weight. Its codes then no longer decode to their error."""
    store, sources = old.store, defaultdict(set)
    for decision, weight, _ in work.plan.pieces_by_weight():
        sources[decision.tensor.name].add(weight.stored.name)
    places = {output.name: index for index, output in enumerate(old.manifest.outputs)}
    # A tensor that has changed in part cannot be checked.
    checked = {
        i: places[t.name] for i, t in enumerate(work.layout.tensors) if not sources[t.name] & skip
    }

    def piece(number: int) -> Piece | None:
        index, own = work.layout.find(number)
        if index not in checked:
            return None
        reads, encode = work.recipe_for(number)
        scale = old.manifest.outputs[checked[index]].global_scale
        slots = store.slots(store.layout.first_piece[checked[index]] + own)
        shown = tuple(Slot(store.folder.shown(s.file), s.offset, s.size) for s in slots)
        return Piece(number, reads, replace(encode, global_scale=scale), shown)

    _, sums = measure_pieces(work, kept_in, filter(None, map(piece, work.reading_order())), runner)
    return {
        name
        for index, tensor in enumerate(work.layout.tensors)
        if index not in checked
        or not agrees(
            old.manifest.outputs[checked[index]], [sums[n] for n in work.layout.numbers(index)]
        )
        for name in sources[tensor.name]
    }
