"""Which devices each role runs on, and whether its model fits its layout."""

from collections.abc import Mapping
from dataclasses import dataclass

from checkpoint_convert.shape import ModelShape
from mindrl.config.schema import Recipe, RoleConfig
from mindrl.roles import Role

# A prefill gathers the keys that it attends to. They may be this many times the tokens that it computes.
PREFILL_CONTEXT_FACTOR = 8
_MORE_NODES = "; for more nodes, use shell_scripts/launch_cluster.sh or set cluster.address"


@dataclass(frozen=True)
class Pool:
    devices: int
    roles: Mapping[Role, RoleConfig]


def plan_pools(recipe: Recipe, roles: Mapping[Role, RoleConfig], visible: int | None) -> list[Pool]:
    """The actor's pool, then those of the roles that have their own. `visible` is None on CPU."""
    own = [Pool(role.devices, {name: role}) for name, role in roles.items() if name is not Role.ACTOR and role.devices]
    shared = {name: role for name, role in roles.items() if name is Role.ACTOR or not role.devices}
    taken = sum(pool.devices for pool in own)
    total = recipe.cluster.devices if recipe.cluster.devices != "auto" else visible or taken + 1
    return [Pool(recipe.actor.devices or total - taken, shared), *own]


def pool_problems(recipe: Recipe, pools: list[Pool], visible: int | None) -> list[str]:
    needed, limit, found = sum(pool.devices for pool in pools), recipe.cluster.devices, []
    if pools[0].devices < 1:
        return ["the roles' own pools leave no device for the actor; raise cluster.devices"]
    if limit != "auto" and needed > limit:
        found.append(f"the roles' pools take {needed} devices, but cluster.devices is {limit}")
    elif visible is not None and needed > visible:
        found.append(
            f"the run needs {needed} devices, but {visible} are visible" + _MORE_NODES * (not recipe.cluster.address)
        )
    per_node = recipe.cluster.devices_per_node
    for pool in pools:
        hosts_engine = Role.ACTOR in pool.roles and recipe.rollout.shares_devices
        for name, role in {**pool.roles, **({Role.SAMPLER: recipe.sampler} if hosts_engine else {})}.items():
            if (
                name not in (Role.ACTOR, Role.SAMPLER)
                and Role.ACTOR in pool.roles
                and role.parallel == recipe.actor.parallel
            ):
                continue
            key, parallel = f"{name.section}.parallel", role.parallel
            if pool.devices % parallel.replica_size:
                found.append(
                    f"{key}: tp x pp x cp = {parallel.replica_size} does not divide its {pool.devices} device(s); "
                    f"set {name.section + '.devices' if role.devices else 'cluster.devices'} to a multiple"
                )
            if pool.devices % parallel.pp == 0 and pool.devices // parallel.pp % (parallel.ep * parallel.etp):
                found.append(
                    f"{key}: ep x etp = {parallel.ep * parallel.etp} does not divide "
                    f"the {pool.devices // parallel.pp} device(s) of a pipeline stage"
                )
            if per_node != "auto" and min(per_node, pool.devices) % parallel.tp:
                found.append(f"{key}: tp={parallel.tp} does not divide cluster.devices_per_node ({per_node})")
    return found


def cpu_token_budget(role: RoleConfig, shape: ModelShape) -> int:
    """A CPU gains nothing from larger micro-batches, however much memory is free."""
    # Hidden-state elements over all layers. Pipelining does not help: the first stage holds a micro-batch a stage.
    per_cp_rank = 2**25 * role.parallel.tp // (shape.hidden_size * shape.layers)
    return min(max(per_cp_rank, 512), 16384) * role.parallel.cp


def model_problems(name: Role, role: RoleConfig, shape: ModelShape) -> list[str]:
    key, parallel, recompute = name.section, role.parallel, role.recompute
    found = [f"{key}.parallel: {problem}" for problem in parallel.layout.problems(shape)]
    if role.backend == "fsdp2":
        return found if parallel.tp == parallel.pp == 1 else []
    if shape.experts and shape.experts.layers and parallel.tp > 1 and not parallel.sequence_parallel:
        found.append(f"{key}.parallel.sequence_parallel must be true for a model with experts and tp above 1")
    if not found and recompute.granularity == "full" and recompute.method == "uniform":
        counts = parallel.layout.layer_counts(shape.layers)
        if any(count % recompute.layers for count in counts):
            found.append(f"{key}.recompute.layers={recompute.layers} must divide the layers of every stage {counts}")
    if role.moe.balance_loss_coef and not shape.experts:
        found.append(f"{key}.moe.balance_loss_coef is set, but the model has no experts")
    if role.moe.bias_update_rate and not (shape.experts and shape.experts.sigmoid):
        found.append(f"{key}.moe.bias_update_rate is set, but the model's router has no bias")
    return found
