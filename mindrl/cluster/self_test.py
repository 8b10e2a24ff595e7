"""The device's self-test on every rank of a worker group."""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.distributed as dist

from mindrl.errors import RunError
from mindrl.protocol.calls import WorkerGroup, on_workers
from mindrl.protocol.worker import WorkerInterface
from patches import Device
from patches.selftest.collectives import check_collectives
from patches.selftest.finding import Finding
from patches.selftest.kernels import check_kernels

log = logging.getLogger("mindrl")


def _collectives_in_use(device: Device) -> Iterator[Finding]:
    """Each on the groups that use it: on others, it would open connections that hold memory for the whole run."""
    from megatron.core import parallel_state as state

    for group, names in (
        (dist.group.WORLD, "all_reduce broadcast"),
        (state.get_tensor_model_parallel_group(), "all_gather reduce_scatter"),
        (state.get_data_parallel_group(with_context_parallel=True), "all_gather reduce_scatter"),
        (state.get_context_parallel_group(), "all_to_all"),
        (state.get_expert_model_parallel_group(), "all_to_all"),
        (state.get_expert_tensor_parallel_group(), "uneven_all_gather uneven_reduce_scatter"),
        (state.get_pipeline_model_parallel_group(), "send_and_receive"),
    ):
        if group and group.size() > 1:
            yield from check_collectives(device, group, names.split())


def check_rank(device: Device, dtype: str, quick: bool, on_progress: Callable[[], None]) -> list[Finding]:
    from megatron.core import parallel_state

    group, findings = parallel_state.get_tensor_model_parallel_group(), []
    for checks in (
        _collectives_in_use(device) if quick else check_collectives(device, group),
        check_kernels(device, getattr(torch, dtype), group, timed=not quick),
    ):
        for finding in checks:
            findings.append(finding)
            on_progress()
    return findings


def self_test(workers: WorkerGroup, dtype: str, quick: bool) -> list[Finding]:
    """Rank 0's findings, each replaced by the first rank's that failed."""
    by_rank = on_workers(workers).call(WorkerInterface.self_test, dtype, quick).result()
    return [
        next(
            (one._replace(name=f"{one.name} on rank {r}") for r, one in enumerate(same) if one.status == "FAIL"),
            same[0],
        )
        for same in zip(*by_rank, strict=True)
    ]


def prove_device(groups: Iterable[WorkerGroup], device: Device, dtype: str) -> None:
    distinct = {id(workers): workers for workers in groups}.values()
    findings = [finding for workers in distinct for finding in self_test(workers, dtype, quick=True)]
    if failed := [f"\n  {finding.name}: {finding.detail}" for finding in findings if finding.status == "FAIL"]:
        raise RunError(f"{device.name} failed its self-test; `mindrl doctor` says more{''.join(failed)}")
    log.info("%s passed %d self-tests", device.name, sum(finding.status == "ok" for finding in findings))
