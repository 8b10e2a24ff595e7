"""One device, in the driver's process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mindrl.cluster.interface import Cluster, WorkerGroup
from mindrl.cluster.worker import Worker
from mindrl.config.placement import Pool
from mindrl.config.schema import Parallel
from patches import Device


@dataclass
class _Done:
    value: Any

    def result(self) -> list[Any]:
        return [self.value]

    handles = result


class LocalCluster(Cluster):
    size = 1

    def __init__(self, device: Device) -> None:
        self.device = device
        device.prepare_process()
        self.worker: Worker | None = None

    def start(self, pools: Sequence[Pool]) -> dict[str, WorkerGroup]:
        self.worker = Worker()
        self.worker.join(0, 1, None, self.device, 0, Parallel())
        return dict.fromkeys(pools[0].roles, self)

    def submit(self, role: str | None, method: str, arguments: Sequence[tuple[Any, ...]]) -> _Done:
        assert self.worker
        return _Done(self.worker.call(role, method, *arguments[0]))

    def close(self) -> None:
        if self.worker:
            self.worker.close()
            self.worker = None
