"""The actor's layouts that fit, best first."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from mindrl.config.placement import Pool, model_problems, pool_problems
from mindrl.config.schema import Parallel, Recompute, RoleConfig
from mindrl.planning.memory import ENGINE_PHASES, Estimator
from mindrl.roles import Role

_SHOWN = 8
_RECOMPUTING = (Recompute(), Recompute(granularity="full"))
# Rough costs of communication, as shares of the arithmetic, for each doubling. They only order the layouts.
_DOUBLING_COSTS = {"tp": 0.07, "cp": 0.05, "ep": 0.03}


def divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


def _layouts(estimator: Estimator, devices: int, per_node: int) -> Iterator[Parallel]:
    shape = estimator.sizes[Role.ACTOR].shape
    megatron = estimator.recipe.actor.backend == "megatron"
    for tp in divisors(math.gcd(devices, per_node), 16 if megatron else 1):
        for pp in divisors(devices // tp, min(shape.layers, 32) if megatron else 1):
            stage = devices // pp
            for cp, ep in product(
                divisors(stage // tp, 16), divisors(stage, shape.experts.count if shape.experts else 1)
            ):
                # Context parallelism only pays when each rank keeps a few thousand tokens.
                if cp == 1 or (estimator.prompt + estimator.response) // cp >= 2048:
                    yield Parallel(tp=tp, pp=pp, cp=cp, ep=ep)


def _relative_time(estimator: Estimator, role: RoleConfig, devices: int) -> float:
    """Of an update, over that of the arithmetic alone."""
    parallel, layers = role.parallel, estimator.sizes[Role.ACTOR].shape.layers
    batching = estimator.batching(Role.ACTOR, estimator.budgets(Pool(devices, {Role.ACTOR: role})))
    bubble = 1 + (parallel.pp - 1) / batching.micro_batches
    uneven = max(parallel.layout.layer_counts(layers)) * parallel.pp / layers
    samples = estimator.recipe.samples_per_step / estimator.recipe.algorithm.updates_per_step
    idle = math.ceil(samples / batching.dp) * batching.dp / samples
    talk = 1 + sum(cost * math.log2(getattr(parallel, kind)) for kind, cost in _DOUBLING_COSTS.items())
    return bubble * uneven * idle * talk * (4 / 3 if role.recompute.granularity == "full" else 1)


def suggest_layouts(estimator: Estimator, pools: list[Pool], per_node: int) -> list[dict[str, Any]]:
    """The phases with an engine awake are left out, since `rollout.memory_fraction` decides whether they fit."""
    recipe, pool, shape = estimator.recipe, pools[0], estimator.sizes[Role.ACTOR].shape
    candidates = []
    for parallel, recompute in product(_layouts(estimator, pool.devices, per_node), _RECOMPUTING):
        actor = recipe.actor.model_copy(update={"parallel": parallel, "recompute": recompute})
        if not model_problems(Role.ACTOR, actor, shape) and not pool_problems(
            recipe, [Pool(pool.devices, {Role.ACTOR: actor})], None
        ):
            candidates.append((_relative_time(estimator, actor, pool.devices), actor))

    found = []
    for time, actor in sorted(candidates, key=lambda candidate: candidate[0]):
        following = {
            name: role.model_copy(update={"parallel": actor.parallel})
            if role.parallel == recipe.actor.parallel
            else role
            for name, role in pool.roles.items()
        }
        phases = estimator.phases(replace(pool, roles={**following, Role.ACTOR: actor}))
        peak = max(
            held["total"]
            for phase, held in phases.items()
            if phase not in ENGINE_PHASES or not recipe.rollout.shares_devices
        )
        if peak <= estimator.limit(pools):
            sizes = {kind: getattr(actor.parallel, kind) for kind in ("tp", "pp", "cp", "ep")}
            dp, granularity = pool.devices // actor.parallel.replica_size, actor.recompute.granularity
            found.append(
                {**sizes, "dp": dp, "recompute": granularity, "peak_bytes": peak, "relative_time": round(time, 2)}
            )
        if len(found) == _SHOWN:
            break
    return found
