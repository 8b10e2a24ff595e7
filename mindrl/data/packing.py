"""Sequences as one token stream, in which every shared prefix appears once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Packed(NamedTuple):
    """A prefix tree in depth-first order."""

    tokens: np.ndarray
    positions: np.ndarray
    # For each token, where the tokens that follow from it end.
    subtree_stops: np.ndarray
    # For each sequence, where its tokens are in the stream.
    paths: list[np.ndarray]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    # Most pairs part early.
    for stop in (min(length, 64), length):
        if (differs := first[:stop] != second[:stop]).any():
            return int(differs.argmax())
    return length


def pack(sequences: Sequence[np.ndarray], multiple: int = 1) -> Packed:
    """The stream is never empty, and its length divides by `multiple`: filler that nothing sees makes it so."""
    capacity = sum(map(len, sequences)) + multiple
    tokens, positions, stops = (np.zeros(capacity, dtype=np.int64) for _ in range(3))
    previous = path = np.zeros(0, dtype=np.int64)
    paths, size = [path] * len(sequences), 0
    # In sorted order, a sequence shares its longest prefix with the one before it.
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].astype(np.int32).tobytes()):
        sequence = sequences[index]
        shared = common_length(previous, sequence)
        added = np.arange(size, size + len(sequence) - shared)
        tokens[added], positions[added] = sequence[shared:], np.arange(shared, len(sequence))
        path = paths[index] = np.concatenate([path[:shared], added])
        previous, size = sequence, size + len(added)
        stops[path] = size
    total = max(-(-size // multiple), 1) * multiple
    stops[size:total] = total
    return Packed(tokens[:total], positions[:total], stops[:total], paths)


def pad(sequences: Sequence[np.ndarray]) -> Packed:
    """A row for each sequence, for a model that cannot take a tree. Filler comes last, so that nothing sees it."""
    rows, width = max(len(sequences), 1), max([1, *map(len, sequences)])
    tokens, paths = (
        np.zeros(rows * width, dtype=np.int64),
        [row * width + np.arange(len(s)) for row, s in enumerate(sequences)],
    )
    for sequence, path in zip(sequences, paths, strict=True):
        tokens[path] = sequence
    return Packed(tokens, np.tile(np.arange(width), rows), np.repeat(np.arange(1, rows + 1) * width, width), paths)
