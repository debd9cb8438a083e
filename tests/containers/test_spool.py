import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamq.containers import spool
from streamq.containers.folder import Span

pytestmark = pytest.mark.quick

SEGMENT, BLOCK, CAPACITY = 16, 256, 2048
FILES = {name: random.Random(name).randbytes(size) for name, size in (("a", 50_001), ("b", 300))}


@pytest.fixture(scope="module", autouse=True)
def small():
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("SEGMENT", SEGMENT), ("BLOCK", BLOCK), ("LARGEST_SPOOL", CAPACITY)):
            patch.setattr(spool, name, size)
        yield


class Server:
    def __init__(self):
        self.requests = self.sent = 0
        self.fails, self.closed = False, threading.Event()

    def __call__(self, span):
        self.requests += 1
        try:
            for at in range(span.offset, span.offset + span.size, 7):
                if self.fails:
                    raise ConnectionError
                self.sent += len(chunk := FILES[span.file][at : span.offset + span.size][:7])
                yield chunk
        finally:
            self.closed.set()


def check(own, file, offset, size, is_onward=False):
    whole = FILES[file]
    expected = whole[(offset := offset % len(whole)) :][:size]
    found = own.read(Span(file, offset, len(expected)), len(whole), is_onward)
    assert found.tobytes() == expected


_READS = st.tuples(
    st.sampled_from("aab"), st.integers(0, 6000), st.integers(0, 2500), st.booleans()
)


@given(st.lists(_READS, max_size=30))
def test_any_reads_from_any_threads_get_their_bytes(reads):
    own = spool.Spool(Server())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda read: check(own, *read), reads))
    assert not own._file or own._file.seek(0, 2) <= CAPACITY


def test_layers_that_are_read_in_any_order_take_at_most_a_request_a_block():
    own, draw = spool.Spool(server := Server()), random.Random(0)
    for layer in range(0, 50_000, 1000):
        for offset in draw.sample(range(layer, layer + 1000, 20), 50):
            check(own, "a", offset, 20)
    assert server.requests <= 50_000 / BLOCK
    assert server.sent < 1.2 * 50_000


def test_samples_from_all_over_a_file_do_not_fetch_all_of_it():
    own = spool.Spool(server := Server())
    for offset in random.Random(0).sample(range(0, 50_000, SEGMENT), 300):
        check(own, "a", offset, 2)
    assert server.sent < CAPACITY + 2 * 300 * SEGMENT


def test_a_failed_request_is_made_again_and_an_abandoned_one_is_closed():
    own = spool.Spool(server := Server())
    server.fails = True
    with pytest.raises(ConnectionError):
        check(own, "a", 0, 100)
    server.fails = False
    server.closed.clear()
    check(own, "a", 0, 100)
    assert not server.closed.is_set()
    del own
    gc.collect()
    assert server.closed.wait(30)
