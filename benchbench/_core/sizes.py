"""The size of a model's input: a square's side, or a height and a width."""

import math

Size = int | tuple[int, int]
"""A side, or a height and a width.

`size_of` always makes a square a plain int, so that equal sizes compare equal.
"""


def size_of(height: int, width: int) -> Size:
    """Return the size with these sides."""
    return height if height == width else (height, width)


def sides(size: Size) -> tuple[int, int]:
    """Return a size's height and width."""
    return (size, size) if isinstance(size, int) else size


def area(size: Size) -> int:
    """Return the number of pixels in an image of this size."""
    return math.prod(sides(size))


def equal_side(size: Size) -> int:
    """Return the side of the square with as many pixels, for defaults that depend on an image's scale."""
    return round(math.sqrt(area(size)))


def size_text(size: Size) -> str:
    """Return "224" for a square, and otherwise the height and width as in "32 x 64"."""
    return str(size) if isinstance(size, int) else sides_text(size)


def sides_text(size: Size) -> str:
    """Return the height and width as in "224 x 224"."""
    return " x ".join(map(str, sides(size)))
