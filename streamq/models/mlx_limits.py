"""The refusal of a config that mlx-lm cannot follow, where `[mlx] requires` cannot state it."""

from streamq.errors import InputError
from streamq.models.side_files import CONFIG


def beyond_mlx(family: str, setting: str) -> InputError:
    return InputError(
        f"{CONFIG}: mlx-lm cannot run {family} with {setting}. Choose another target with --to."
    )
