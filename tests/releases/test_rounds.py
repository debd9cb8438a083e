"""Properties of the order in which a release reads its source and sends its files off."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamq.containers.folder import Span
from streamq.engine import shared_reads
from streamq.engine.makers import Piece
from streamq.releases.items import Item, hub_name
from streamq.releases.rounds import Extent, passes

pytestmark = pytest.mark.quick

ROOM = 100
extents = st.builds(
    lambda first, length, size: Extent(first, first + length, size),
    st.integers(0, 50),
    st.integers(0, 50),
    st.integers(1, ROOM),
)


@given(st.lists(extents, max_size=30), st.booleans())
def test_no_round_exceeds_the_room_or_sends_a_file_that_lacks_pieces(listed, one_is_begun):
    files = dict(enumerate(listed))
    if one_is_begun and files:
        files[0] = files[0]._replace(is_begun=True)
    held, sent = {key for key, file in files.items() if file.is_begun}, []
    for step in (step for each in passes(files, ROOM) for step in each):
        held |= set(step.opens)
        assert sum(files[key].size for key in held) <= ROOM
        assert all(key in held and files[key].last < step.stop for key in step.closes)
        held -= set(step.closes)
        sent += step.closes
    assert sorted(sent) == list(files)


@given(st.lists(extents, min_size=1, max_size=30))
def test_one_pass_serves_if_the_files_that_overlap_fit(listed):
    room = max(sum(f.size for f in listed if f.first <= at <= f.last) for at in range(101))
    assert len(passes(dict(enumerate(listed)), room)) == 1


@given(st.lists(st.tuples(st.integers(0, 2**27), st.integers(0, 2**23)), min_size=1, max_size=60))
def test_windows_hold_their_pieces_and_stay_small(places):
    pieces = [
        Piece(n, (Span("a", *own), Span("scales", n // 3, 4)), None, ())
        for n, own in enumerate(sorted(places))
    ]
    found = list(shared_reads.windows((0, piece) for piece in pieces))
    assert [piece for window in found for _, piece in window.pieces] == pieces
    for window in found:
        assert window.size <= shared_reads.LARGEST_WINDOW
        for span in (span for _, piece in window.pieces for span in piece.reads):
            assert any(
                own.file == span.file and 0 <= span.offset - own.offset <= own.size - span.size
                for own in window.spans
            )


@given(st.text(), st.text(), st.sampled_from(["gguf", "mlx"]))
def test_any_name_gives_a_repository_that_the_hub_allows(name, label, target):
    from huggingface_hub.utils import validate_repo_id

    path = Item(hub_name(label)[:40] or "x", target, {}).path(hub_name(name) or "model")
    validate_repo_id(f"owner/{path.partition('/')[0]}")
