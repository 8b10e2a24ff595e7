"""The routes of a weight sync: which rank of the actor sends which piece of a tensor to each rank of the sampler."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import Region, area, overlap
from mindrl.errors import RunError
from mindrl.planning.state_memory import round_up

# Regions of Hugging Face tensors, each after its tensor's name: those that a rank offers, or that it wants.
BlockList = Sequence[tuple[str, Region]]
# The ranks of the actor that hold the same block.
Holders = tuple[int, ...]

# A rank has two chunks for sending and two for receiving, which together take the memory of a bucket.
CHUNKS_PER_BUCKET = 4
# However small `bucket_mb` is, the largest tensor takes about this many rounds at most.
_MOST_CHUNKS_PER_TENSOR = 64
# A piece's bytes are a multiple of this, so that what follows it in a buffer can be viewed as any dtype.
ALIGNMENT = 16


class Piece(NamedTuple):
    """A region of a tensor that travels as one, and the bytes that it takes in a buffer."""

    name: str
    region: Region
    size: int


@dataclass(eq=False)
class Order:
    """What one receiver gets. Receivers that want the same blocks share one."""

    # By tensor name, its pieces, each after the index of its holders in `Routes.holders`.
    pieces: dict[str, list[tuple[int, Piece]]] = field(default_factory=dict)
    # Their bytes, by that index.
    sizes: Counter[int] = field(default_factory=Counter)


@dataclass
class Routes:
    """For each receiver, its order and the holder that sends each part of it."""

    holders: list[Holders]
    orders: list[Order]
    # For each receiver, by the index of the holders, the one of them that sends.
    senders: list[dict[int, int]]
    # Whether receiver `r` is in the process of the actor's rank `r`. What that rank "sends" to it does not travel.
    is_colocated: bool
    # The most bytes that a rank sends in one round, and that it receives.
    chunk: int
    # The bytes that travel, from each rank of the actor and to each receiver.
    sent: list[int]
    received: list[int]


def chunk_bytes(bucket: int, largest_tensor: int) -> int:
    """The bytes of one of a rank's transfer buffers, for buckets of `bucket` bytes."""
    chunk = max(bucket // CHUNKS_PER_BUCKET, largest_tensor // _MOST_CHUNKS_PER_TENSOR)
    return round_up(max(chunk, 1), ALIGNMENT)


class _Catalog:
    """The blocks that the actor's ranks offer, and the pieces of them that make up any wanted block."""

    def __init__(self, model: ModelConfig, offers: Sequence[BlockList], width: int, bucket: int) -> None:
        self.fp32_tensors, self.width = model.fp32_tensors, width
        largest = max(map(math.prod, model.tensor_shapes.values()))
        self.chunk = chunk_bytes(bucket, largest * width)
        # Pieces of a whole chunk would leave the rounds half empty.
        self.piece_limit = self.chunk // 2
        ranks_of_block: dict[tuple[str, Region], list[int]] = defaultdict(list)
        for rank, blocks in enumerate(offers):
            for block in dict.fromkeys(blocks):
                ranks_of_block[block].append(rank)
        self.holders: dict[Holders, int] = {}
        offered: dict[str, list[tuple[int, Region]]] = defaultdict(list)
        for (name, region), ranks in ranks_of_block.items():
            index = self.holders.setdefault(tuple(ranks), len(self.holders))
            offered[name].append((index, region))
        # A sharding is a tensor's blocks, each after the index of its holders. Most layers share theirs with others.
        shardings: dict[tuple[tuple[int, Region], ...], int] = {(): 0}
        self.sharding_of = {name: shardings.setdefault(tuple(own), len(shardings)) for name, own in offered.items()}
        self.shardings = list(shardings)
        self.cuts = cache(self._cuts)
        self.known: dict[tuple[str, Region], list[tuple[int, Piece]]] = {}

    def _cut(self, region: Region, width: int) -> list[Region]:
        """A region as runs of whole rows, each within the limit unless one row is larger."""
        if area(region) * width <= self.piece_limit:
            return [region]
        rows, rest = region[0], region[1:]
        step = max(self.piece_limit // (area(rest) * width), 1)
        return [(rows[start : start + step], *rest) for start in range(0, len(rows), step)]

    def _cuts(self, sharding: int, wanted: Region, width: int) -> list[tuple[int, Region, int]] | None:
        """The holders, region and bytes of each piece of `wanted`, or None if they do not add up to it."""
        cuts = []
        for index, region in self.shardings[sharding]:
            if area(common := overlap(region, wanted)):
                cuts += [(index, cut, round_up(area(cut) * width, ALIGNMENT)) for cut in self._cut(common, width)]
        return cuts if sum(area(cut) for _, cut, _ in cuts) == area(wanted) else None

    def _pieces(self, name: str, wanted: Region) -> list[tuple[int, Piece]]:
        cuts = self.cuts(self.sharding_of.get(name, 0), wanted, 4 if name in self.fp32_tensors else self.width)
        if cuts is None:
            raise RunError(f"the actor's ranks do not hold {name} exactly once")
        return [(index, Piece(name, region, size)) for index, region, size in cuts]

    def order(self, wanted: BlockList) -> Order:
        order = Order()
        for block in dict.fromkeys(wanted):
            pieces = self.known.get(block)
            if pieces is None:
                pieces = self.known[block] = self._pieces(*block)
            order.pieces.setdefault(block[0], []).extend(pieces)
            for index, piece in pieces:
                order.sizes[index] += piece.size
        return order


def _deal(sizes: dict[int, int], holders: Holders) -> Iterator[tuple[int, int]]:
    """Yield (receiver, sender) pairs that give each holder a run of the receivers, and an equal share of their `sizes`.

    Runs keep the traffic near: a colocated receiver gets the other TP shards from its own replica, on its own node.
    """
    total, before = sum(sizes.values()), 0
    for receiver, size in sizes.items():
        yield receiver, holders[(before + size // 2) * len(holders) // total]
        before += size


def route_sync(
    model: ModelConfig,
    offers: Sequence[BlockList],
    wants: Sequence[BlockList],
    *,
    is_colocated: bool,
    width: int,
    bucket: int,
) -> Routes:
    """Find a sender for every element that a receiver wants.

    `offers[rank]` lists the blocks that a rank of the actor holds, and `wants[rank]` those that a rank of the sampler
    takes. A weight has `width` bytes, and a bucket `bucket`. It is a `RunError` if a wanted element has no holder.
    """
    catalog = _Catalog(model, offers, width, bucket)
    holders = list(catalog.holders)
    distinct: dict[tuple[tuple[str, Region], ...], Order] = {}
    orders = []
    for wanted in map(tuple, wants):
        order = distinct.get(wanted)
        if order is None:
            order = distinct[wanted] = catalog.order(wanted)
        orders.append(order)

    senders: list[dict[int, int]] = [{} for _ in wants]
    sent, received = [0] * len(offers), [0] * len(wants)
    # By the index of the holders, the bytes that each receiver needs of them.
    needs: dict[int, dict[int, int]] = defaultdict(dict)
    for receiver, order in enumerate(orders):
        for index, size in order.sizes.items():
            if is_colocated and receiver in holders[index]:
                senders[receiver][index] = receiver
            else:
                needs[index][receiver] = size
    for index, sizes in needs.items():
        for receiver, sender in _deal(sizes, holders[index]):
            senders[receiver][index] = sender
            sent[sender] += sizes[receiver]
            received[receiver] += sizes[receiver]

    largest_piece = max((piece.size for pieces in catalog.known.values() for _, piece in pieces), default=0)
    return Routes(holders, orders, senders, is_colocated, max(catalog.chunk, largest_piece), sent, received)
