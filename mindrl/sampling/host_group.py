"""How the ranks that must make the same passes in the same order agree, without waiting for the device."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# For making such a group. The driver watches for hangs.
GLOO_OPTIONS: dict[str, Any] = {"backend": "gloo", "timeout": timedelta(days=7), "group_desc": "on the host"}


class HostGroup:
    """A gloo group of such peers, or None for a rank that has none."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group

    def least(self, *numbers: int) -> list[int]:
        """All-reduce each number to its minimum over the peers."""
        if self.group is None:
            return list(numbers)
        tensor = torch.tensor(numbers, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MIN, self.group)
        return tensor.tolist()

    def all_agree(self, holds: bool) -> bool:
        """Whether `holds` is true on every peer. All of them must ask."""
        return bool(self.least(int(holds))[0])
