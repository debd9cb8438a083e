"""Finds each point of a plot a place for its label."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Point = tuple[float, float]
_HEIGHT = 16
_CLEARANCE = 7  # Around a point's centre.


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    def meets(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def nearest(self, point: Point) -> Point:
        x, y = point
        return min(max(x, self.left), self.right), min(max(y, self.top), self.bottom)

    def distance(self, point: Point) -> float:
        return math.dist(point, self.nearest(point))


def placed(points: Sequence[Point], widths: Sequence[float], frame: Box) -> list[Box]:
    """The most crowded points choose first. Labels overlap only if the frame is full."""
    taken = [Box(x - _CLEARANCE, y - _CLEARANCE, x + _CLEARANCE, y + _CLEARANCE) for x, y in points]
    crowding = [sum(1 / (1 + math.dist(point, other)) for other in points) for point in points]
    boxes = {}
    for index in sorted(range(len(points)), key=lambda index: -crowding[index]):
        point = points[index]
        options = sorted(
            _options(point, widths[index], frame), key=lambda b: _cost(b, point, points)
        )
        free = (box for box in options if not any(map(box.meets, taken)))
        boxes[index] = next(free, options[0])
        taken.append(boxes[index])
    return [boxes[index] for index in range(len(points))]


def _options(point: Point, width: float, frame: Box) -> Iterator[Box]:
    x, y = point
    near = [x + _CLEARANCE + 1, x - _CLEARANCE - 1 - width, x - width / 2]
    far = [x + 24, x - 24 - width, *range(int(frame.left), int(frame.right), 40)]
    rows = int((frame.bottom - frame.top) / _HEIGHT * 2)
    for row in sorted(range(-rows, rows + 1), key=abs):
        top = y + (row - 1) * _HEIGHT / 2
        if frame.top <= top <= frame.bottom - _HEIGHT:
            for left in (*near, *far):
                if frame.left <= left <= frame.right - width:
                    yield Box(left, top, left + width, top + _HEIGHT)


def _cost(box: Box, point: Point, points: Sequence[Point]) -> int:
    """Near its point, level with it, and not where it would seem to be another's."""
    own = box.distance(point)
    is_ambiguous = any(box.distance(other) < 14 for other in points if other != point)
    return round(own + abs((box.top + box.bottom) / 2 - point[1]) / 4 + 12 * is_ambiguous)
