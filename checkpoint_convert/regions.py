"""Rectangles of tensors: one range per dimension."""

import math
from collections.abc import Sequence

Region = tuple[range, ...]


def full(shape: Sequence[int]) -> Region:
    """The region that covers a whole tensor of this shape."""
    return tuple(range(size) for size in shape)


def area(region: Region) -> int:
    """The number of elements in a region."""
    return math.prod(len(span) for span in region)


def overlap(first: Region, second: Region) -> Region:
    """The region that both cover. Its area is 0 if they do not meet."""
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))


def within(inner: Region, outer: Region) -> tuple[slice, ...]:
    """The index that picks `inner` out of a tensor that holds `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def share(span: range, index: int, count: int) -> range:
    """Part `index` of `span`, cut into `count` equal parts. A remainder belongs to none of them."""
    size = len(span) // count
    return span[index * size : (index + 1) * size]
