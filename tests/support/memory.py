import re

import pytest

import streamq


def smallest_cap(source, **options):
    """In MiB, as the refusal of a smaller one names it."""
    with pytest.raises(streamq.InputError) as caught:
        streamq.plan(source, memory="10MiB", **options)
    return int(re.search(r"--memory (\d+)MiB", str(caught.value))[1])
