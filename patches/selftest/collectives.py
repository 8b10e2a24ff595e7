"""Each collective in use, on values whose result is known. Rank `r` contributes multiples of `r + 1`."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from patches.devices.collectives import stand_ins
from patches.devices.device import Device
from patches.selftest.finding import Finding, failure

# What came, and what should have.
Outcome = tuple[Tensor, list[float]]


class _Checks:
    """Each public method runs one kind of collective, and returns its `Outcome` on this rank."""

    def __init__(self, device: Device, group: dist.ProcessGroup) -> None:
        self.device = device.torch_device
        self.group = group
        self.stand_ins = stand_ins(device)
        self.rank, self.size = group.rank(), group.size()
        # This rank's contribution, and all ranks' in order.
        self.own, self.all = self.rank + 1, range(1, self.size + 1)

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.stand_ins.get(name, getattr(dist, name))(*args, group=self.group, **kwargs)

    def _tensor(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=self.device)

    def all_reduce(self) -> Outcome:
        results = [self._tensor([self.own]) for _ in range(3)]
        for result, operation in zip(results, (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.AVG), strict=True):
            self._call("all_reduce", result, op=operation)
        return torch.cat(results), [sum(self.all), self.size, sum(self.all) / self.size]

    def broadcast(self) -> Outcome:
        result = self._tensor([self.own])
        self._call("broadcast", result, group_src=self.size - 1)
        return result, [self.size]

    def all_gather(self) -> Outcome:
        result = self._tensor([0] * self.size)
        self._call("all_gather_into_tensor", result, self._tensor([self.own]))
        return result, list(self.all)

    def reduce_scatter(self) -> Outcome:
        results = [self._tensor([0]) for _ in range(2)]
        for result, operation in zip(results, (dist.ReduceOp.SUM, dist.ReduceOp.AVG), strict=True):
            self._call("reduce_scatter_tensor", result, self._tensor(self.all) * self.own, op=operation)
        return torch.cat(results), [self.own * sum(self.all), self.own * sum(self.all) / self.size]

    def uneven_all_gather(self) -> Outcome:
        results = [self._tensor([0] * n) for n in self.all]
        self._call("all_gather", results, self._tensor([self.own] * self.own))
        return torch.cat(results), [n for n in self.all for _ in range(n)]

    def uneven_reduce_scatter(self) -> Outcome:
        parts = [self._tensor([n * self.own] * n) for n in self.all]
        result = self._tensor([0] * self.own)
        self._call("reduce_scatter", result, parts)
        return result, [self.own * sum(self.all)] * self.own

    def all_to_all(self) -> Outcome:
        """Rank `r` gets `r` values from each, so rank 0 gets none, like an expert that no token chose."""
        sent, received = list(range(self.size)), [self.rank] * self.size
        result, values = self._tensor([0] * sum(received)), self._tensor([self.own] * sum(sent))
        self._call("all_to_all_single", result, values, received, sent, async_op=True).wait()
        return result, [n for n in self.all for _ in range(self.rank)]

    def send_and_receive(self) -> Outcome:
        result = self._tensor([0])
        if self.size == 1:
            return result, [0]
        following, previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        messages = [
            dist.P2POp(dist.isend, self._tensor([self.own]), group=self.group, group_peer=following),
            dist.P2POp(dist.irecv, result, group=self.group, group_peer=previous),
        ]
        for work in dist.batch_isend_irecv(messages):
            work.wait()
        return result, [self.all[previous]]


COLLECTIVES = tuple(name for name in vars(_Checks) if not name.startswith("_"))


def check_collectives(
    device: Device, group: dist.ProcessGroup, names: Iterable[str] = COLLECTIVES
) -> Iterator[Finding]:
    """Run the named collectives, and yield a finding for each. All ranks of `group` call this together."""
    checks = _Checks(device, group)
    for name in names:
        try:
            result, expected = getattr(checks, name)()
            found = result.tolist()
        except Exception as error:
            yield failure(name, error)
            continue
        if all(abs(value - wanted) <= 1e-5 * wanted for value, wanted in zip(found, expected, strict=True)):
            yield Finding(name, "ok", f"{device.backend} on {checks.size} rank(s)")
        else:
            yield Finding(name, "FAIL", f"{device.backend} gave {found[:8]}, not {expected[:8]}")
