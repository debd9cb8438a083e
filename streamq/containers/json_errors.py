"""All that msgspec raises for JSON that is malformed, not UTF-8, or nested too deep."""

import msgspec

JSON_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)
