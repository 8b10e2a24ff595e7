"""Bringing the roles' models up on the cluster."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.formats.megatron_folder import iteration_name
from checkpoint_convert.model_files import find_model
from mindrl.cluster.interface import Cluster, Pending, WorkerGroup
from mindrl.cluster.self_test import prove_device
from mindrl.config.models import as_saved
from mindrl.config.placement import TRAINED, Pool
from mindrl.config.schema import Role
from mindrl.stages.inputs import Inputs
from mindrl.stages.sizing import size_to_memory
from mindrl.training.checkpoints import RunState, role_folder
from mindrl.training.role import RoleHandle
from mindrl.training.spec import EngineSpec, Weights
from patches import Device

log = logging.getLogger("mindrl")


def _locate(weights: Weights, cluster: Cluster, remote: bool) -> Weights:
    """Download and check the weights here, unless each node has to find its own."""
    folder = Path(weights.location).expanduser()
    if remote and not folder.is_dir():
        return weights
    if not cluster.shares_storage:
        return replace(weights, partial=True)
    folder = find_model(weights.location)
    source = open_checkpoint(folder, weights.model, recipe_layout=weights.layout)
    for note in source.notes + ["its prediction layer is not trained, and will not be exported"] * bool(source.carried):
        log.warning("%s: %s", weights.location, note)
    return replace(weights, location=str(folder.resolve()))


def locate_all(inputs: Inputs, cluster: Cluster, checkpoint: Path | None) -> dict[str, Weights]:
    """The weights of the roles that get them neither from a checkpoint nor from the actor."""
    saved = [name for name in TRAINED if checkpoint and not inputs.adapters.get(name)]
    fresh = {name: weights for name, weights in inputs.weights.items() if name not in ("sampler", *saved)}
    distinct = {weights.location: weights for weights in fresh.values()}
    located = {key: _locate(weights, cluster, bool(inputs.recipe.cluster.address)) for key, weights in distinct.items()}
    return {name: located[weights.location] for name, weights in fresh.items()}


def _choose_gemm(inputs: Inputs, workers: Sequence[WorkerGroup], dtype: str, state: RunState) -> None:
    """One rank's timing decides for all, and a resumed run keeps its choice."""
    choice: str = inputs.recipe.cluster.cpu_gemm
    if choice == "auto" and state.gemm and dtype == "float32":
        choice = state.gemm
    for group in (workers[0], *workers):
        arguments = (choice, inputs.models["actor"].shape.hidden_size, dtype)
        choice = group.submit(None, "choose_gemm", [arguments] * group.size).result()[0]
    state.gemm = choice


def _as_saved(role: RoleHandle, checkpoint: Path, state: RunState, cluster: Cluster) -> EngineSpec:
    spec, folder = role.spec, cluster.path_for_workers(role_folder(checkpoint, role.name))
    has_own_files = state.roles[role.name]["layout"] == role.layout_name and not spec.adapters
    own = role.rank_folders() if has_own_files else ["*rank_*"] * role.workers.size
    cluster.provide(folder, role.workers, [f"*/{name}/*" for name in own])
    iteration = folder / iteration_name(state.step)
    if spec.adapters:
        return replace(spec, adapters_location=iteration)
    return replace(spec, weights=Weights(str(iteration), as_saved(spec.model, folder), not cluster.shares_storage))


def _add_engine(role: RoleHandle) -> Pending:
    return role.workers.submit(None, "add_engine", [(role.name, role.spec)] * role.workers.size)


def _spec(inputs: Inputs, name: str, role: Role, dtype: str, training: bool) -> EngineSpec:
    recipe, rollout = inputs.recipe, inputs.recipe.rollout
    # A sampler holds the actor's adapters only if they reach it unmerged.
    owner = "actor" if name == "sampler" and not rollout.sync.merge_lora else name
    adapters, model = inputs.adapters.get(owner), inputs.models["actor" if name == "sampler" else name]
    return EngineSpec(
        role,
        model,
        None,
        dtype,
        trainable=training and name in TRAINED,
        temperature=rollout.temperature or 1.0,
        only_scores=name in ("reference", "reward_model"),
        replays_routes=name == "actor" and rollout.replay_routes,
        longest_sample=inputs.longest_sample,
        adapters=adapters,
        adapters_location=Path(role.lora.path).expanduser().resolve() if adapters and role.lora.path else None,
        seed=recipe.run.seed,
    )


def _served_sampler(inputs: Inputs, workers: WorkerGroup, device: Device, dtype: str) -> RoleHandle:
    rollout = inputs.recipe.rollout
    max_sequences = rollout.sequences_at_a_time(device.name == "cpu")
    rollout = rollout.model_copy(update={"max_model_len": inputs.sampling_context, "max_sequences": max_sequences})
    spec = _spec(inputs, "sampler", inputs.recipe.sampler, dtype if rollout.dtype == "auto" else rollout.dtype, False)
    sizes = " ".join(f"{kind}={getattr(rollout.parallel, kind)}" for kind in ("tp", "pp", "ep"))
    where = ", ".join(rollout.urls) or f"{workers.size} device(s) ({sizes})"
    log.info("sampler: %s, %s on %s", rollout.engine, spec.dtype, where)
    return RoleHandle("sampler", replace(spec, rollout=rollout), workers)


def _announce(role: RoleHandle, device: Device) -> None:
    spec = role.spec
    log.info(
        "%s: %s, %s on %d %s (dp=%d cp=%d %s), up to %d tokens a micro-batch%s",
        *(role.name, spec.model.family.model_type, spec.dtype, role.workers.size, device.name, role.dp),
        *(role.parallel.cp, role.layout_name, spec.token_budget),
        f", adapters of rank {spec.adapters.rank} on {len(spec.adapters.weights)} weights" if spec.adapters else "",
    )


def start_roles(
    inputs: Inputs,
    cluster: Cluster,
    device: Device,
    pools: list[Pool],
    weights: dict[str, Weights],
    state: RunState,
    checkpoint: Path | None,
    training: bool,
) -> dict[str, RoleHandle]:
    recipe = inputs.recipe
    dtype = device.default_dtype if recipe.model.dtype == "auto" else recipe.model.dtype
    workers = cluster.start(pools)
    if device.name != "cpu":
        prove_device(workers.values(), device, dtype)
    _choose_gemm(inputs, list(workers.values()), dtype, state)
    roles, loading = {}, []
    if recipe.rollout.uses_server and inputs.generates:
        # First, since an engine measures the free memory as it starts.
        roles["sampler"] = _served_sampler(inputs, workers.get("sampler", workers["actor"]), device, dtype)
        loading.append(_add_engine(roles["sampler"]))
        if recipe.rollout.shares_devices:
            loading[0].result()
    trainers = [name for name in inputs.roles if name not in roles]
    for name in trainers:
        spec = replace(_spec(inputs, name, inputs.roles[name], dtype, training), weights=weights.get(name))
        role = roles[name] = RoleHandle(name, spec, workers[name])
        if checkpoint and name in TRAINED:
            role.spec = _as_saved(role, checkpoint, state, cluster)
        loading.append(_add_engine(role))
        if checkpoint and name in TRAINED and training:
            folder = cluster.path_for_workers(role_folder(checkpoint, name))
            loading.append(role.everywhere("load_optimizer", folder, state.step, state.roles[name]))
    for pending in loading:
        pending.result()
    size_to_memory(inputs, roles, pools, device, state)
    for name in trainers:
        _announce(roles[name], device)
    for role in (roles[name] for name in trainers if inputs.roles[name].backend == "fsdp2"):
        if obstacle := role.everywhere("obstacle_to_packing").result()[0]:
            role.shares_prefixes = False
            log.warning("the %s pads its samples instead of packing them, which is slower: %s", role.name, obstacle)
    if training and recipe.algorithm.kl_coef and recipe.reference_is_base:
        roles["reference"] = copy.copy(roles["actor"])
        roles["reference"].is_base = True
    return roles
