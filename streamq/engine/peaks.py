"""The stage for codecs with a scale that whole tensors share: it finds their largest values."""

import math
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from streamq.codecs.codec import ErrorSums, largest_magnitude
from streamq.containers.checksums import checksum
from streamq.containers.dtypes import Bytes
from streamq.containers.folder import Folder
from streamq.engine.conversion import Conversion
from streamq.engine.makers import Encode, Piece, Tally
from streamq.engine.stage import Stage, Workspace


class FindPeak(msgspec.Struct, frozen=True, gc=False):
    """Makes no bytes. Its sum of squared values is that of the piece's largest value alone."""

    encode: Encode

    def make(self, source: Folder, data: Sequence[Bytes], parts: Sequence[Bytes]) -> Tally:
        encode = self.encode
        peak, _ = encode.on_values(
            source, encode.own(data), lambda values: largest_magnitude(values, encode.dtype)
        )
        return Tally(ErrorSums(0.0, peak**2))


class Peaks(Stage):
    name = "peaks"

    def __init__(self, work: Conversion) -> None:
        self._work = work

    def run(self, workspace: Workspace) -> None:
        work, groups = self._work, self._work.scale_groups
        tensor_of = {n: i for group in groups for i in group for n in work.layout.numbers(i)}

        def piece(number: int) -> Piece:
            reads, encode = work.recipe_for(number)
            return Piece(number, reads, FindPeak(encode), ())

        numbers = filter(tensor_of.__contains__, work.reading_order())
        receipts = workspace.scan("measuring", numbers, piece)
        peaks: dict[int, float] = defaultdict(float)
        for number, index in tensor_of.items():
            peaks[index] = max(peaks[index], math.sqrt(receipts[number].squared_values))
        workspace.pin(
            checksum(repr(sorted(peaks.items())).encode()),
            "whose scales came from other peaks than it finds now: the source has changed, or its "
            "journal is damaged. Undo the change, or add --restart to replace that job.",
        )
        work.take_peaks(peaks)
