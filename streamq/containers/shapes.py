"""Arithmetic on shapes."""

from streamq.containers.dtypes import Shape


def unravel(index: int, shape: Shape) -> Shape:
    position = []
    for length in reversed(shape):
        index, place = divmod(index, length)
        position.append(place)
    return tuple(reversed(position))
