"""A rank's part in a sync: rounds of all-to-all, each packed while the one before it travels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.regions import Region, area, full, within
from mindrl.planning.sync_routes import Piece, joined
from mindrl.protocol.weight_sync import Arrivals, Blocks, Bucket, Payload, Reader, Round, StreamSpec, views_within

# A tensor's name, a region of it, and that region's values.
_Part = tuple[str, Region, Tensor]


def _total(by_peer: Mapping[int, list[Piece]]) -> int:
    return sum(piece.size for pieces in by_peer.values() for piece in pieces)


@dataclass
class WeightStream:
    """One rank's end of weight sync. It may send, receive, or do both when colocated."""

    spec: StreamSpec
    # None if nothing travels to this rank or from it.
    group: dist.ProcessGroup | None
    # Where the buffers are.
    device: torch.device
    on_progress: Callable[[], None]

    def dtype_of(self, name: str) -> torch.dtype:
        """The dtype in which a tensor travels."""
        return torch.float32 if name in self.spec.fp32_tensors else getattr(torch, self.spec.dtype)

    def _views(self, buffer: Tensor, by_peer: Mapping[int, list[Piece]]) -> Iterator[_Part]:
        """A round's pieces as they lie in a uint8 buffer, peer after peer."""
        offset = 0
        for peer in sorted(by_peer):
            for name, region, size in by_peer[peer]:
                dtype = self.dtype_of(name)
                stretch = buffer[offset : offset + area(region) * dtype.itemsize]
                yield name, region, stretch.view(dtype).view([len(span) for span in region])
                offset += size

    def _start(self, own: Round, read: Reader, outgoing: Tensor, incoming: Tensor) -> dist.Work:
        """Pack what this rank sends in a round, and start the all-to-all."""
        for name, region, view in self._views(outgoing, own.sends):
            for part, values in read(name, region):
                view[within(part, region)].copy_(values)
        sent, received = (
            [sum(piece.size for piece in by_peer.get(peer, ())) for peer in self.spec.members]
            for by_peer in (own.sends, own.receives)
        )
        return dist.all_to_all_single(
            incoming[: sum(received)], outgoing[: sum(sent)], received, sent, group=self.group, async_op=True
        )

    def exchange(self, rounds: list[Round], read: Reader) -> Iterator[list[_Part]]:
        """Go through the rounds, and yield what arrives in each. It is overwritten once the next is asked for."""
        if not self.group:
            yield from ([] for _ in rounds)
            return
        sizes = max(_total(one.sends) for one in rounds), max(_total(one.receives) for one in rounds)
        # Two of each, so that one round is packed and unpacked while another travels.
        buffers = [[torch.empty(size, dtype=torch.uint8, device=self.device) for size in sizes] for _ in range(2)]
        works = [self._start(rounds[0], read, *buffers[0])]
        for index, own in enumerate(rounds):
            if index + 1 < len(rounds):
                works.append(self._start(rounds[index + 1], read, *buffers[(index + 1) % 2]))
            works.pop(0).wait()
            _, incoming = buffers[index % 2]
            yield list(self._views(incoming, own.receives))
            self.on_progress()


class _Delivery(NamedTuple):
    """Parts of the tensors of one bucket, and whether all the others that travel have come before them."""

    bucket: int
    parts: list[_Part]
    is_last: bool


class Transfer(Arrivals):
    """One sync on one rank. It sends what `read` gives as it goes, so every rank must `finish` it."""

    def __init__(self, stream: WeightStream, payload: Payload, read: Reader) -> None:
        self.stream, self.plan, self.read = stream, stream.spec.plans[payload], read
        self.deliveries = self._deliver()

    def _deliver(self) -> Iterator[_Delivery]:
        """What arrives, bucket after bucket. One round may end a bucket and begin the next."""
        bucket_of = {name: index for index, bucket in enumerate(self.plan.buckets) for name in bucket}
        present = 0
        for own, parts in zip(self.plan.rounds, self.stream.exchange(self.plan.rounds, self.read), strict=True):
            by_bucket = defaultdict(list)
            for part in parts:
                by_bucket[bucket_of[part[0]]].append(part)
            for bucket in range(present, own.complete):
                yield _Delivery(bucket, by_bucket[bucket], is_last=True)
                self.stream.on_progress()
            present = own.complete
            if by_bucket[present]:
                yield _Delivery(present, by_bucket[present], is_last=False)

    def fill(self, blocks: Blocks) -> None:
        assert not self.plan.local  # a colocated native sampler borrows the actor's weights
        for delivery in self.deliveries:
            for name, region, values in delivery.parts:
                for part, view in views_within(blocks, name, region):
                    view.copy_(values[within(part, region)])

    def _put(self, bucket: Bucket, shape: tuple[int, ...], part: _Part) -> None:
        """Copy a part into its whole tensor. Each has its own memory, since vLLM keeps some for a while."""
        name, region, values = part
        if name not in bucket:
            bucket[name] = torch.empty(shape, dtype=self.stream.dtype_of(name), device=self.stream.device)
        bucket[name][within(region, full(shape))].copy_(values)

    def _put_local(self, bucket: Bucket, name: str, shape: tuple[int, ...]) -> None:
        """Add what the actor in this process holds of a tensor. If that is all of it, in one block, it is only lent."""
        for held in joined([piece.region for piece in self.plan.local[name]]):
            for region, values in self.read(name, held):
                if region == full(shape):
                    bucket[name] = values.to(self.stream.device, self.stream.dtype_of(name))
                else:
                    self._put(bucket, shape, (name, region, values))

    def buckets(self) -> Iterator[Bucket]:
        bucket: Bucket = {}
        for delivery in self.deliveries:
            shapes = self.plan.buckets[delivery.bucket]
            for part in delivery.parts:
                self._put(bucket, shapes[part[0]], part)
            if not delivery.is_last:
                continue
            for name, shape in shapes.items():
                if name in self.plan.local:
                    self._put_local(bucket, name, shape)
            bucket = {name: bucket[name] for name in shapes}  # in the model's order
            yield bucket
            bucket.clear()  # so that its memory is free for the next

    def finish(self) -> None:
        """Go through the rounds that are left: all of them, on a rank that only sends."""
        for _ in self.deliveries:
            pass
