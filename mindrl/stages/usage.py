"""A step's throughput and memory."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

from mindrl.cluster.role_handle import RoleHandle
from mindrl.data.sample import Sample
from mindrl.errors import WorkerError
from mindrl.planning.flops import flops, flops_per_unit
from mindrl.protocol.calls import on_workers
from mindrl.protocol.engines import RoleEngine
from mindrl.protocol.results import Usage
from mindrl.protocol.worker import WorkerInterface
from mindrl.reporting import console
from mindrl.reporting.metrics import Metrics
from mindrl.roles import Role

log = logging.getLogger("mindrl")
_MB = 2**20


class UsageMeter:
    def __init__(self, roles: Mapping[Role, RoleHandle], peak_tflops: float | Literal["auto"]) -> None:
        # A reference that is the actor with its adapters off is counted with the actor.
        self.roles = {role: handle for role, handle in roles.items() if not handle.is_base}
        self.per_unit = {role: flops_per_unit(handle.spec.model) for role, handle in roles.items()}
        self.devices = sum(
            handle.workers.size
            for role, handle in roles.items()
            if role is Role.ACTOR or handle.spec.role_config.devices
        )
        if peak_tflops == "auto":
            actor = roles[Role.ACTOR]
            rates = on_workers(actor.workers).call(WorkerInterface.gemm_rate, actor.spec.dtype).result()
            peak_tflops = max(rates) / 1e12
        self.peak_tflops = peak_tflops
        self.said: set[str] = set()

    def _take(self) -> dict[Role, list[Usage]]:
        calls = {role: handle.engine.call(RoleEngine.take_usage) for role, handle in self.roles.items()}
        usages = {}
        for role, call in calls.items():
            try:
                usages[role] = call.result()
            except WorkerError:
                # The next weight sync finds an engine's dead replica too, and can start it again.
                if not (self.roles[role].spec.rollout and self.roles[role].spec.role_config.devices):
                    raise
        return usages

    def reset(self) -> None:
        """Forget the work since the last call, as after an evaluation."""
        self._take()

    def measure(self, step: int, samples: Sequence[Sample], seconds: float) -> Metrics:
        """The `perf/` metrics of the work since the last call. It also logs the kernels that were passed over."""
        usages = self._take()
        done = sum(flops(usage.work, self.per_unit[name]) for name, ranks in usages.items() for usage in ranks)
        every = [usage for ranks in usages.values() for usage in ranks]
        for notice in sorted({notice for usage in every for notice in usage.notices} - self.said):
            log.warning("%s", notice)
            self.said.add(notice)
        if step == 1:
            for rank in self.roles[Role.ACTOR].first_replica():
                usage = usages[Role.ACTOR][rank]
                log.log(console.STEP, "%s", console.memory_line(rank, step, usage.allocated / _MB, usage.peak / _MB))
        tokens = sum(len(sample.prompt_ids) + len(sample.response_ids) for sample in samples)
        tflops = done / 1e12 / seconds / self.devices
        return {
            "perf/tokens_per_second": tokens / seconds / self.devices,
            "perf/tflops": tflops,
            "perf/mfu": tflops / self.peak_tflops,
            "perf/memory_mb": max(usage.allocated for usage in every) / _MB,
            "perf/peak_memory_mb": max(usage.peak for usage in every) / _MB,
        }
