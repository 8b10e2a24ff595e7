"""Sequence packing: sequences as one token stream, in which every shared prefix appears once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Packed(NamedTuple):
    """Sequences as one stream of tokens: a prefix tree in depth-first order. All the arrays are int64.

    Token `i` attends to token `j` when `j <= i < subtree_stops[j]`.
    """

    # [tokens]: the token ids.
    tokens: np.ndarray
    # [tokens]: each token's position in its own sequence.
    positions: np.ndarray
    # [tokens]: for each token, the index after the last token that follows from it.
    subtree_stops: np.ndarray
    # For each sequence, [its tokens]: their indices in the stream.
    paths: list[np.ndarray]


def common_length(first: np.ndarray, second: np.ndarray) -> int:
    """The length of the prefix that two arrays of token ids share."""
    length = min(len(first), len(second))
    # Most pairs part early.
    for stop in (min(length, 64), length):
        if (differs := first[:stop] != second[:stop]).any():
            return int(differs.argmax())
    return length


def prefix_order_key(ids: np.ndarray) -> bytes:
    """A sort key for arrays of token ids, under which those with a common prefix are neighbours."""
    return ids.astype(np.int32, copy=False).tobytes()


def pack(sequences: Sequence[np.ndarray], multiple: int = 1) -> Packed:
    """Pack arrays of token ids into a prefix tree, whose `paths` are in the order of `sequences`.

    Padding that no real token attends to comes last, so that the stream is never empty and its length divides by
    `multiple`.
    """
    capacity = sum(map(len, sequences)) + multiple
    tokens, positions, stops = (np.zeros(capacity, dtype=np.int64) for _ in range(3))
    previous = path = np.zeros(0, dtype=np.int64)
    paths = [path] * len(sequences)
    size = 0
    # In sorted order, a sequence shares its longest prefix with the one before it.
    for index in sorted(range(len(sequences)), key=lambda i: prefix_order_key(sequences[i])):
        sequence = sequences[index]
        shared = common_length(previous, sequence)
        added = np.arange(size, size + len(sequence) - shared)
        tokens[added] = sequence[shared:]
        positions[added] = np.arange(shared, len(sequence))
        path = paths[index] = np.concatenate([path[:shared], added])
        previous = sequence
        size += len(added)
        stops[path] = size
    total = max(-(-size // multiple), 1) * multiple
    stops[size:total] = total
    return Packed(tokens[:total], positions[:total], stops[:total], paths)


def pad(sequences: Sequence[np.ndarray]) -> Packed:
    """Lay sequences out as right-padded rows, flattened to [rows * longest], for a model that cannot take a tree."""
    rows = max(len(sequences), 1)
    width = max([1, *map(len, sequences)])
    tokens = np.zeros(rows * width, dtype=np.int64)
    paths = [row * width + np.arange(len(sequence)) for row, sequence in enumerate(sequences)]
    for sequence, path in zip(sequences, paths, strict=True):
        tokens[path] = sequence
    positions = np.tile(np.arange(width), rows)
    stops = np.repeat(np.arange(1, rows + 1) * width, width)
    return Packed(tokens, positions, stops, paths)
