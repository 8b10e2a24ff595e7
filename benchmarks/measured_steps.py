"""GRPO steps on one device, with no checkpoint. Each adds a line to a file, so a run that is cut short still counts."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks.roofline import Ceilings, Group, limits
from benchmarks.top_kernels import Kernels, kernel_times
from mindrl.cluster.local import LocalCluster
from mindrl.config.loading import find_recipe, load_recipe
from mindrl.data.sample import Sample, by_group
from mindrl.driver.roles import locate_weights, start_roles
from mindrl.driver.session import open_session
from mindrl.protocol.sampler import NATIVE_SAMPLER
from mindrl.roles import Role
from mindrl.rollout.generator import Generator
from mindrl.stages import ray_grpo
from mindrl.stages.rollouts import Rollouts
from mindrl.stages.step import Step
from patches import Device


def _ceilings(device: Device, dtype: torch.dtype) -> Ceilings:
    """A large product; and a copy that no cache holds, with the bytes read and written."""
    source = torch.ones(2**24 if device.traits.is_host else 2**28, device=device.torch_device)
    target, times = torch.empty_like(source), []
    for _ in range(5):
        device.api.synchronize()
        start = time.perf_counter()
        target.copy_(source)
        device.api.synchronize()
        times.append(time.perf_counter() - start)
    return Ceilings(max(device.gemm_rate(dtype) for _ in range(3)), 2 * source.nbytes / min(times))


@dataclass
class _ProfiledStep(Step):
    device: Device = field(kw_only=True)
    kernels: dict[str, Kernels] = field(default_factory=dict)

    @contextmanager
    def profiled(self, name: str) -> Iterator[None]:
        with kernel_times(self.device) as self.kernels[name]:
            yield

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self.profiled(name) if name == "update" else super().phase(name)


class _Rollouts(Rollouts):
    def generate(self, step: Step) -> list[Sample]:
        with step.profiled("sampling") if isinstance(step, _ProfiledStep) else nullcontext():
            return super().generate(step)


def main(results: Path, overrides: dict[str, Any], profiles: bool) -> None:
    """The last of `run.steps` is not timed. With `profiles` it gives the top kernels."""

    def record(row: dict[str, Any]) -> None:
        with open(results, "a") as file:
            file.write(json.dumps(row) + "\n")

    recipe = load_recipe(find_recipe("quickstart"), overrides, True)
    with ExitStack() as stack:
        session = open_session(recipe, stack)
        inputs, cluster, device, state = session.inputs, session.cluster, session.device, session.state
        roles = start_roles(session, locate_weights(session))
        rollouts = _Rollouts(inputs, Generator(inputs, roles, cluster), 0)
        dtype = getattr(torch, recipe.model.dtype)
        ceilings = _ceilings(device, dtype)
        assert isinstance(cluster, LocalCluster) and cluster.worker
        sampler = cluster.worker.engines[NATIVE_SAMPLER].replica.spec
        sizes = f"micro-batches have up to {roles[Role.ACTOR].spec.token_budget} tokens, and the KV cache "
        sizes += f"{sampler.cache_tokens}; it is {'kept' if sampler.keeps_cache else 'freed'} during the update"

        for number in range(1, recipe.run.steps or 0):
            step = Step(number, inputs, roles, state)
            with step.phase("step"):
                ray_grpo.train_step(step, rollouts)
            groups = [
                Group(len(group[0].prompt_ids), [len(sample.response_ids) for sample in group])
                for group in by_group(rollouts.latest)
            ]
            record(
                {
                    **step.metrics,
                    "perf/peak_memory_mb": device.peak_memory() / 2**20,
                    "limits": limits(inputs.models[Role.ACTOR].config, dtype.itemsize, groups, ceilings),
                    "ceilings": ceilings,
                    "device": device.describe(0),
                    "notices": [sizes, *device.notices],
                }
            )
        if profiles:
            last = _ProfiledStep(number + 1, inputs, roles, state, device=device)
            ray_grpo.train_step(last, rollouts)
            record({"kernels": last.kernels})


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(sys.argv[2]))
