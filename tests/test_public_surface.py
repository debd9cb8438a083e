"""Programs written against a release must keep working. Add lines to the pin; never change one."""

from pathlib import Path

import pytest
from support.surface import facts

PIN = Path(__file__).with_name("public_surface.txt")
WIDENED = {  # Each takes all that it took.
    "eval --text: text, required": "eval --text: text, multiple",
    **{
        f"{command} --text: text": f"{command} --text: text, multiple"
        for command in ("calibrate", "plan", "quantize", "recipe")
    },
}


def test_the_exports_flags_exit_codes_and_json_keys_are_as_pinned(tmp_path):
    pytest.importorskip("transformers")
    pinned, found = set(PIN.read_text().splitlines()), set(facts(tmp_path))
    kept = found | {old for old, wider in WIDENED.items() if wider in found}
    lost, new = ("\n".join(sorted(each)) for each in (pinned - kept, found - pinned))
    assert not lost, f"Released, and now removed, renamed or changed. Restore:\n{lost}"
    assert not new, f"New, and a promise from now on. Add these lines to {PIN.name}:\n{new}"
