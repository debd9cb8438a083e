"""The refusal of a config that mlx-lm cannot follow, where `[mlx] requires` cannot state it."""

from streamq.checkpoints.side_files import CONFIG
from streamq.errors import InputError


def beyond_mlx(family: str, setting: str) -> InputError:
    return InputError(
        f"{CONFIG}: mlx-lm cannot run {family} with {setting}. Choose another target with --to."
    )
