"""Rehashes every byte of an output against its manifest."""

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from streamq.containers.local_folder import LocalFolder, plain_reads
from streamq.containers.safetensors_file import StoredTensor
from streamq.engine.runners.runner import Runner
from streamq.engine.stores.finished import Finished
from streamq.results import Damage


@dataclass
class Findings:
    files: dict[str, str] = field(default_factory=dict)  # From a stored name to its problem.
    pieces: dict[int, list[int]] = field(default_factory=dict)  # With the parts that differ.
    strays: list[str] = field(default_factory=list)

    def as_damage(self, finished: Finished) -> list[Damage]:
        store = finished.store
        in_tensors: dict[str, Damage] = {}
        for number, bad_parts in sorted(self.pieces.items()):
            tensor = store.layout.tensors[store.layout.find(number)[0]]
            parts, problem = tensor.parts, "its bytes are changed or missing"
            if finished.manifest.settings.tuning and tensor.is_quantized:
                problem += "; the job was tuned, and --repair cannot make tuned weights again"
            if finished.manifest.settings.calibration and tensor.is_quantized:
                problem += "; --repair cannot make weights again that got error feedback"
            for part in bad_parts:
                name, file = parts[part].name, store.folder.shown(store.slots(number)[part].file)
                in_tensors.setdefault(name, Damage(file, name, problem))
        stray = "streamq did not write it, and a loader may read it; remove it"
        return [
            *(
                Damage(store.folder.shown(name), None, problem)
                for name, problem in self.files.items()
            ),
            *in_tensors.values(),
            *(Damage(name, None, stray) for name in self.strays),
        ]


def find_damage(finished: Finished, runner: Runner, skipped: Container[str] = ()) -> Findings:
    """The `skipped` weight files are not looked at."""
    store, folder = finished.store, finished.store.folder
    findings = Findings({n: why for n, why in finished.size_problems().items() if n not in skipped})
    for file in finished.manifest.files:
        if file.name not in skipped and finished.intact_bytes(file) is None:
            what = "header does" if file.header_size else "bytes do"
            findings.files.setdefault(
                store.place_of(file.name), f"its {what} not match the manifest"
            )
    for span in (span for span in finished.paddings() if span.file not in skipped):
        if span.file not in findings.files and folder.read(span).any():
            findings.files[span.file] = "the padding between its tensors is not zero"
    findings.files |= finished.metadata_problems({})
    if isinstance(folder, LocalFolder):
        findings.strays = [
            name
            for name, entry in folder.list().items()
            if name.startswith("model") and name.endswith(".safetensors") and not entry.is_folder
            if name not in store.weight_files
        ]

    def compare(number: int, found: tuple[str | None, ...]) -> None:
        expected = finished.checksums(number)
        if found != expected:
            findings.pieces[number] = [i for i, own in enumerate(found) if own != expected[i]]

    layout = store.layout
    tensors = [i for i, tensor in enumerate(layout.tensors) if tensor.parts[0].file not in skipped]
    stage = runner.meter("verifying", sum(layout.tensors[index].size for index in tensors))
    pieces = ((n, store.slots(n)) for index in tensors for n in layout.numbers(index))
    runner.hash_pieces(stage, folder, pieces, compare, store.has_file_per_part)
    return findings


def read_with_safetensors(finished: Finished, damaged: Container[str]) -> Iterator[Damage]:
    """Checksums only show that a header is as we wrote it. The format's own reader judges that.

    It maps a local file, and reads no weight.
    """
    from safetensors import SafetensorError, safe_open

    folder = finished.store.folder
    if finished.store.has_file_per_part or not isinstance(folder, LocalFolder) or plain_reads():
        return
    parts: dict[str, list[StoredTensor]] = defaultdict(list)
    for part in finished.store.layout.parts():
        if part.file.endswith(".safetensors") and part.file not in damaged:
            parts[part.file].append(part)
    for file, own in parts.items():
        try:
            with safe_open(folder.path(file), framework="numpy") as opened:
                for part in own:
                    view = opened.get_slice(part.name)
                    found = view.get_dtype(), view.get_shape()
                    if found != (part.dtype, list(part.shape)):
                        yield Damage(
                            file, part.name, "safetensors reads it as {} {}".format(*found)
                        )
        except SafetensorError as error:
            yield Damage(file, None, f"safetensors cannot read it ({error})")
