"""A rank's part in a sync: each sender broadcasts its stretch of a bucket, and receivers make whole tensors of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.regions import Region, area, full, overlap, within
from mindrl.protocol.weight_sync import Blocks, Bucket, BucketPlan, Part, Payload, aligned, bytes_per_element


def _view(buffer: Tensor, part: Part, dtype: str) -> Tensor:
    """A part's bytes in a bucket's uint8 buffer, as a tensor of its region's shape."""
    stretch = buffer[part.offset : part.offset + area(part.region) * bytes_per_element(dtype)]
    return stretch.view(getattr(torch, dtype)).view(*map(len, part.region))


class _BucketBuffer:
    """Bytes for one bucket at a time. Fresh host memory would cost more than the transfer."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self.buffer: Tensor | None = None

    def take(self) -> Tensor:
        """The [size] uint8 buffer: the same as last time, unless somebody still has a view of that."""
        # vLLM keeps tensors until their layer is complete. Unused, only the buffer and this call hold the storage.
        if self.buffer is None or torch._C._storage_Use_Count(self.buffer.untyped_storage()._cdata) > 2:
            self.buffer = None
            self.buffer = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        return self.buffer


def _whole_tensors(plan: BucketPlan, pieces: Blocks, room: _BucketBuffer) -> Bucket:
    """A bucket's tensors, put together from their pieces. A piece that is a whole tensor is used as it is."""
    bucket = {}
    buffer = None
    used = 0
    for name, (shape, dtype) in plan.tensors.items():
        own = pieces[name]
        region, piece = own[0]
        if region == full(shape):
            bucket[name] = piece.to(room.device, getattr(torch, dtype))
            continue
        if buffer is None:
            buffer = room.take()
        bucket[name] = _view(buffer, Part(name, full(shape), used), dtype)
        used += aligned(bucket[name].nbytes)
        for region, piece in own:
            bucket[name][within(region, full(shape))] = piece
    return bucket


@dataclass
class WeightStream:
    """One rank's end of the weight sync's process group. It may send, receive, or do both when colocated."""

    plans: Mapping[Payload, list[BucketPlan]]
    # None when one rank is both the actor and the sampler.
    group: dist.ProcessGroup | None
    # For each sender in the group, its rank among the actor's.
    senders: list[int]
    # This process's rank among the actor's, if it is one of them.
    actor_rank: int | None
    device: torch.device
    on_progress: Callable[[], None]

    def buckets(self, own: Blocks, payload: Payload, receives: bool) -> Iterator[Bucket]:
        """Go through a sync: send this rank's parts of `own`, and yield each bucket's whole tensors by name.

        Every rank of the group must go through to the end. The buckets are empty unless it `receives`, and each is
        cleared when the next is asked for.
        """
        size = max(plan.size for plan in self.plans[payload])
        for_transfer, for_wholes = _BucketBuffer(size, self.device), _BucketBuffer(size, self.device)
        for plan in self.plans[payload]:
            pieces = self._exchange(plan, own, for_transfer.take()) if self.group else own
            bucket = _whole_tensors(plan, pieces, for_wholes) if receives else {}
            del pieces
            yield bucket
            bucket.clear()  # so that its room is free again
            self.on_progress()

    def _exchange(self, plan: BucketPlan, own: Blocks, buffer: Tensor) -> Blocks:
        """Broadcast each sender's stretch of a bucket in turn, and return all the parts as views of `buffer`."""
        pieces: dict[str, list[tuple[Region, Tensor]]] = {name: [] for name in plan.tensors}
        for sender, (stretch, parts) in plan.senders.items():
            for part in parts:
                _, dtype = plan.tensors[part.name]
                view = _view(buffer, part, dtype)
                pieces[part.name].append((part.region, view))
                if sender != self.actor_rank:
                    continue
                for region, block in own[part.name]:
                    if overlap(region, part.region) == region:
                        view[within(region, part.region)].copy_(block)
            dist.broadcast(buffer[stretch], group=self.group, group_src=self.senders.index(sender))
        return pieces
