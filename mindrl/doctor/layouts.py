"""As much of a recipe's layouts as this machine's devices hold."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from mindrl.config.engine_checks import engine_rules
from mindrl.config.schema import Parallel, Recipe
from mindrl.planning.checks import planned_pools
from mindrl.planning.suggest import divisors
from mindrl.roles import Role

# Further pipeline stages would need further layers, and run no other code.
_MOST_STAGES = 2


def _layouts(real: Parallel, devices: int, pipelines: bool) -> Iterator[Parallel]:
    stages = range(1, (min(real.pp, _MOST_STAGES) if pipelines else 1) + 1)
    choices = [divisors(size, most=devices) for size in (real.tp, real.cp, real.ep, real.etp)]
    for pp, tp, cp, ep, etp in product(stages, *choices):
        sizes = {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "etp": etp, "vpp": min(real.vpp, pp)}
        parallel = real.model_copy(update={**sizes, "layers": None})
        if not (devices % parallel.replica_size or devices % parallel.expert_span or tp % etp):
            yield parallel


def sizes_of(parallel: Parallel, devices: int) -> dict[str, int]:
    sizes = {kind: getattr(parallel, kind) for kind in ("tp", "pp", "vpp", "cp", "ep", "etp")}
    return {**sizes, "dp": devices // parallel.replica_size}


def _suits_the_engine(recipe: Recipe, parallel: Parallel) -> bool:
    rollout = recipe.rollout.model_copy(update={"parallel": parallel, "max_staleness": 0})
    return not any(broken for broken, _ in engine_rules(recipe.model_copy(update={"rollout": rollout})))


def _best(recipe: Recipe, name: Role, real_devices: int, choices: range, pipelines: bool) -> tuple[Parallel, int]:
    """Every kind of parallelism first, and then the widths that a rank sees in the real run."""
    real = recipe.config_of(name).parallel
    kinds = [kind for kind, size in sizes_of(real, real_devices).items() if size > 1]

    def merit(option: tuple[Parallel, int]) -> tuple[int, ...]:
        sizes = sizes_of(*option)
        kept = [kind for kind in kinds if sizes[kind] > 1]
        return len(kept), "dp" not in kept, sizes["tp"], sizes["ep"], sizes["cp"], option[1]

    options = [(parallel, devices) for devices in choices for parallel in _layouts(real, devices, pipelines)]
    if name is Role.SAMPLER:
        options = [option for option in options if _suits_the_engine(recipe, option[0])] or options
    return max(options, key=merit)


def real_devices(recipe: Recipe, on_cpu: bool, available: int) -> dict[Role, int]:
    """The size of each role's pool in the real run."""
    pools = planned_pools(recipe, on_cpu)
    sizes = [pool.devices for pool in pools]
    if recipe.cluster.devices == "auto" and not (on_cpu or recipe.actor.devices):
        sizes[0] = max(sizes[0], available - sum(sizes[1:]))
    found = {name: size for pool, size in zip(pools, sizes, strict=True) for name in pool.roles}
    return {Role.SAMPLER: sizes[0], **found} if recipe.rollout.shares_devices else found


def cut_layouts(recipe: Recipe, real: dict[Role, int], available: int, pipelines: bool) -> dict[str, Any]:
    """The overrides for the roles of `real`. Those with pools of their own keep them, if each can have a device."""
    apart = [name for name in real if name is not Role.ACTOR and recipe.config_of(name).devices]
    apart = apart if available > len(apart) else []
    overrides: dict[str, Any] = {}
    used = 0
    for name in [*apart, Role.ACTOR]:
        most = available - used if name is Role.ACTOR else available // (len(apart) + 1)
        parallel, devices = _best(recipe, name, real[name], range(1, min(most, real[name]) + 1), pipelines)
        overrides.update({f"{name.section}.parallel": parallel.model_dump(), f"{name.section}.devices": devices})
        used += devices
    for name in real.keys() - {Role.ACTOR, *apart}:
        own = _best(recipe, name, real[name], range(devices, devices + 1), pipelines)[0]
        follows_actor = name is not Role.SAMPLER and recipe.config_of(name).parallel == recipe.actor.parallel
        layout = parallel if follows_actor else own
        overrides.update({f"{name.section}.parallel": layout.model_dump(), f"{name.section}.devices": None})
    return {**overrides, "cluster.devices": used}
