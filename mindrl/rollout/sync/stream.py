"""A rank's part in a sync: each sender broadcasts its stretch of a bucket, and receivers make whole tensors of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.regions import Region, area, full, overlap, within
from mindrl.rollout.sync.plan import BucketPlan, Part, width

# Whole tensors, by their Hugging Face names. They may be views of the actor's own, and are only to be read.
Bucket = dict[str, Tensor]
# Views of a rank's own tensors, as blocks of Hugging Face tensors.
Blocks = Mapping[str, Sequence[tuple[Region, Tensor]]]


def _view(buffer: Tensor, part: Part, dtype: str) -> Tensor:
    stretch = buffer[part.offset : part.offset + area(part.region) * width(dtype)]
    return stretch.view(getattr(torch, dtype)).view(*map(len, part.region))


def _whole(pieces: Sequence[tuple[Region, Tensor]], shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    if pieces[0][0] == full(shape):
        return pieces[0][1].to(device, getattr(torch, dtype))
    whole = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    for region, piece in pieces:
        whole[within(region, full(shape))] = piece
    return whole


@dataclass
class WeightStream:
    plan: list[BucketPlan]
    # None when one rank is both the actor and the sampler.
    group: dist.ProcessGroup | None
    # The actor's rank of each sender in the group, and this process's.
    senders: list[int]
    actor_rank: int | None
    device: torch.device
    on_progress: Callable[[], None]

    def buckets(self, own: Blocks, receives: bool) -> Iterator[Bucket]:
        for plan in self.plan:
            pieces = self._exchange(plan, own) if self.group else own
            bucket = {name: _whole(pieces[name], *kind, self.device) for name, kind in plan.tensors.items() if receives}
            del pieces
            yield bucket
            bucket.clear()  # or two would be held while the next one comes
            self.on_progress()

    def _exchange(self, plan: BucketPlan, own: Blocks) -> Blocks:
        # A new buffer each time: vLLM keeps tensors until their layer is complete.
        buffer = torch.empty(plan.size, dtype=torch.uint8, device=self.device)
        pieces: dict[str, list[tuple[Region, Tensor]]] = {name: [] for name in plan.tensors}
        for sender, (stretch, parts) in plan.senders.items():
            for part in parts:
                pieces[part.name].append((part.region, view := _view(buffer, part, plan.tensors[part.name][1])))
                for region, block in own[part.name] if sender == self.actor_rank else ():
                    if overlap(region, part.region) == region:
                        view[within(region, part.region)].copy_(block)
            dist.broadcast(buffer[stretch], group=self.group, group_src=self.senders.index(sender))
        return pieces
