"""One device, in the driver's process. Its output stays on the console; only a server that it launches has a log."""

import gc
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindrl.cluster.interface import Cluster
from mindrl.cluster.logs import LoggedRank, WorkerLogs
from mindrl.cluster.worker import Worker
from mindrl.config.placement import Pool
from mindrl.config.schema import Parallel
from mindrl.errors import WorkerError
from mindrl.protocol.calls import Pending, WorkerGroup
from mindrl.reporting.spool import SpoolReader, spool
from mindrl.roles import Role
from patches import Device


@dataclass
class _Done:
    """The `Pending` of a call that has already run."""

    value: Any

    def result(self) -> list[Any]:
        return [self.value]


class LocalCluster(Cluster):
    """A cluster of one rank, with no Ray. It is also that rank's `WorkerGroup`, whose calls run as they are sent."""

    size = 1

    def __init__(self, device: Device, logs: WorkerLogs) -> None:
        self.device, self.logs = device, logs
        self.cleanup = ExitStack()
        self.cleanup.callback(logs.close)
        device.prepare_process()
        self.worker: Worker | None = None

    def keep_logs(self, folder: Path, claim: Callable[[Path], object] | None = None) -> None:
        self.logs.folder, self.logs.claim = folder, claim

    def start(self, pools: Sequence[Pool]) -> dict[Role, WorkerGroup]:
        self.roles = list(pools[0].roles)
        folder = self.cleanup.enter_context(spool())
        rank = LoggedRank(self.roles, 0, socket.gethostname(), os.getpid())
        self.cleanup.enter_context(self.logs.following(SpoolReader(self.logs.recipe, [folder]), {folder: rank}))
        self.worker = Worker()
        self.worker.join(rank=0, size=1, rendezvous=None, device=self.device, index=0, parallel=Parallel())
        return dict.fromkeys(self.roles, self)

    def submit(self, engine: str | None, method: str, arguments: Sequence[tuple[Any, ...] | None]) -> _Done:
        assert self.worker and arguments[0] is not None
        try:
            return _Done(self.worker.call(engine, method, *arguments[0]))
        except WorkerError as error:
            if error.server:
                error.log = self.logs.for_failure(self.roles, 0, error.server)
            raise

    def wait_any(self, calls: Sequence[Pending[Any]], timeout: float) -> list[int]:
        return list(range(len(calls)))

    def close(self) -> None:
        with self.cleanup:
            if self.worker:
                self.worker.close()
                self.worker = None
                # Models are cyclic, and hold their device memory and their process groups' threads until then.
                gc.collect()
