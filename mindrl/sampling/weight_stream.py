"""A rank's part in a sync: each sender broadcasts its stretch of a bucket, and receivers make whole tensors of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.regions import Region, area, full, overlap, within
from mindrl.protocol.weight_sync import Blocks, Bucket, BucketPlan, Part, Payload, aligned, bytes_per_element


def _view(buffer: Tensor, part: Part, dtype: str) -> Tensor:
    stretch = buffer[part.offset : part.offset + area(part.region) * bytes_per_element(dtype)]
    return stretch.view(getattr(torch, dtype)).view(*map(len, part.region))


class _Room:
    """Bytes for one bucket at a time. Fresh host memory would cost more than the transfer."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self.buffer: Tensor | None = None

    def take(self) -> Tensor:
        # vLLM keeps tensors until their layer is complete. Unused, only the buffer and this call hold the storage.
        if self.buffer is None or torch._C._storage_Use_Count(self.buffer.untyped_storage()._cdata) > 2:
            self.buffer = None
            self.buffer = torch.empty(self.size, dtype=torch.uint8, device=self.device)
        return self.buffer


def _wholes(plan: BucketPlan, pieces: Blocks, room: _Room) -> Bucket:
    bucket, buffer, used = {}, None, 0
    for name, (shape, dtype) in plan.tensors.items():
        if (own := pieces[name])[0][0] == full(shape):
            bucket[name] = own[0][1].to(room.device, getattr(torch, dtype))
            continue
        buffer = room.take() if buffer is None else buffer
        bucket[name] = _view(buffer, Part(name, full(shape), used), dtype)
        used += aligned(bucket[name].nbytes)
        for region, piece in own:
            bucket[name][within(region, full(shape))] = piece
    return bucket


@dataclass
class WeightStream:
    plans: Mapping[Payload, list[BucketPlan]]
    # None when one rank is both the actor and the sampler.
    group: dist.ProcessGroup | None
    # The actor's rank of each sender in the group, and this process's.
    senders: list[int]
    actor_rank: int | None
    device: torch.device
    on_progress: Callable[[], None]

    def buckets(self, own: Blocks, payload: Payload, receives: bool) -> Iterator[Bucket]:
        size = max(plan.size for plan in self.plans[payload])
        for_transfer, for_wholes = _Room(size, self.device), _Room(size, self.device)
        for plan in self.plans[payload]:
            pieces = self._exchange(plan, own, for_transfer.take()) if self.group else own
            bucket = _wholes(plan, pieces, for_wholes) if receives else {}
            del pieces
            yield bucket
            bucket.clear()  # so that its room is free again
            self.on_progress()

    def _exchange(self, plan: BucketPlan, own: Blocks, buffer: Tensor) -> Blocks:
        pieces: dict[str, list[tuple[Region, Tensor]]] = {name: [] for name in plan.tensors}
        for sender, (stretch, parts) in plan.senders.items():
            for part in parts:
                pieces[part.name].append((part.region, view := _view(buffer, part, plan.tensors[part.name][1])))
                for region, block in own[part.name] if sender == self.actor_rank else ():
                    if overlap(region, part.region) == region:
                        view[within(region, part.region)].copy_(block)
            dist.broadcast(buffer[stretch], group=self.group, group_src=self.senders.index(sender))
        return pieces
