"""A step's throughput and memory."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

from mindrl.data.sample import Sample
from mindrl.planning.flops import flops, flops_per_unit
from mindrl.reporting import console
from mindrl.reporting.metrics import Metrics
from mindrl.training.role import RoleHandle

log = logging.getLogger("mindrl")
_MB = 2**20


class UsageMeter:
    def __init__(self, roles: Mapping[str, RoleHandle], peak_tflops: float | Literal["auto"]) -> None:
        self.roles, self.said = {name: role for name, role in roles.items() if not role.is_base}, set[str]()
        self.per_unit = {name: flops_per_unit(role.spec.model) for name, role in roles.items()}
        self.devices = sum(
            role.workers.size for name, role in roles.items() if name == "actor" or role.spec.role.devices
        )
        if peak_tflops == "auto":
            actor = roles["actor"]
            rates = actor.workers.submit(None, "gemm_rate", [(actor.spec.dtype,)] * actor.workers.size).result()
            peak_tflops = max(rates) / 1e12
        self.peak_tflops = peak_tflops

    def reset(self) -> None:
        for pending in [role.everywhere("take_usage") for role in self.roles.values()]:
            pending.result()

    def measure(self, step: int, samples: Sequence[Sample], seconds: float) -> Metrics:
        """Of the work since the last call."""
        asked = {name: role.everywhere("take_usage") for name, role in self.roles.items()}
        usages = {name: pending.result() for name, pending in asked.items()}
        done = sum(flops(usage.work, self.per_unit[name]) for name, ranks in usages.items() for usage in ranks)
        every = [usage for ranks in usages.values() for usage in ranks]
        for notice in sorted({notice for usage in every for notice in usage.notices} - self.said):
            log.warning("%s", notice)
            self.said.add(notice)
        if step == 1:
            for rank in self.roles["actor"].first_replica():
                usage = usages["actor"][rank]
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
