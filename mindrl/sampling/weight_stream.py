"""A rank's part in a sync: it goes through the rounds, and makes its weights of the pieces that arrive."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from checkpoint_convert.regions import area, full, within
from mindrl.protocol.weight_sync import Arrivals, Blocks, Bucket, Payload, Reader, StreamSpec, views_within
from mindrl.sampling.weight_transports import Part, Transport


@dataclass
class WeightStream:
    """One rank's end of weight sync. It may send, receive, or do both when colocated."""

    spec: StreamSpec
    # None if nothing travels to this rank or from it.
    group: dist.ProcessGroup | None
    transport: type[Transport]
    # Where the weights arrive.
    device: torch.device
    on_progress: Callable[[], None]


class Transfer(Arrivals):
    """One sync on one rank. It sends what `read` gives as it goes, so every rank must `finish` it."""

    def __init__(self, stream: WeightStream, payload: Payload, read: Reader) -> None:
        self.stream, self.plan, self.read = stream, stream.spec.plans[payload], read
        self.targets: Blocks = {}
        self.deliveries = self._deliver()

    def _exchange(self) -> Iterator[list[Part]]:
        """Yield what arrives in each round, while the next one travels."""
        stream, rounds = self.stream, self.plan.rounds
        if not stream.group:
            yield from ([] for _ in rounds)
            return
        transport = stream.transport(stream.spec, stream.group, stream.device, rounds, self.read, self.targets)
        started = [transport.start(0)]
        for index in range(len(rounds)):
            if index + 1 < len(rounds):
                started.append(transport.start(index + 1))
            works, parts = started.pop(0)
            while works:
                works.pop().wait()
            yield parts
            stream.on_progress()

    def _deliver(self) -> Iterator[Part | None]:
        """The parts that arrive, bucket after bucket, with None at each one's end. A round may span several."""
        bucket_of = {name: index for index, bucket in enumerate(self.plan.buckets) for name in bucket}
        present = 0
        for own, parts in zip(self.plan.rounds, self._exchange(), strict=True):
            parts.sort(key=lambda part: bucket_of[part[0]], reverse=True)
            while parts or present < own.complete:
                if parts and bucket_of[parts[-1][0]] == present:
                    yield parts.pop()
                else:
                    present += 1
                    yield None
                    self.stream.on_progress()

    def fill(self, blocks: Blocks) -> None:
        assert not self.plan.local  # a colocated native sampler borrows the actor's weights
        self.targets = blocks
        for name, region, values in filter(None, self.deliveries):
            for part, view in views_within(blocks, name, region):
                view.copy_(values if part == region else values[within(part, region)])

    def _put(self, bucket: Bucket, shape: tuple[int, ...], part: Part) -> None:
        """Copy a part into its whole tensor. Each has its own memory, since vLLM keeps some for a while."""
        name, region, values = part
        if name not in bucket:
            bucket[name] = torch.empty(shape, dtype=self.stream.spec.dtype_of(name), device=self.stream.device)
        bucket[name][within(region, full(shape))].copy_(values)

    def _put_local(self, bucket: Bucket, name: str, shape: tuple[int, ...]) -> None:
        """Add what the actor in this process holds of a tensor. If that is all of it, in one block, it is only lent."""
        whole, regions = full(shape), [piece.region for piece in self.plan.local[name]]
        if sum(map(area, regions)) == area(whole):
            regions = [whole]
        for held in regions:
            for region, values in self.read(name, held):
                if region == whole:
                    bucket[name] = values.to(self.stream.device, self.stream.spec.dtype_of(name))
                else:
                    self._put(bucket, shape, (name, region, values))

    def buckets(self) -> Iterator[Bucket]:
        for shapes in self.plan.buckets:
            bucket: Bucket = {}
            while part := next(self.deliveries):
                name, region, values = part
                if region == full(shapes[name]) and not values._is_view():  # it came whole, in memory of its own
                    bucket[name] = values
                else:
                    self._put(bucket, shapes[name], part)
                del values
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
