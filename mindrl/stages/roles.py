"""Bringing the roles' models up on the cluster."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.formats.megatron_folder import iteration_name
from checkpoint_convert.model_config import read_model_config
from checkpoint_convert.model_files import find_model
from mindrl.cluster.interface import Cluster, Pending, WorkerGroup
from mindrl.cluster.self_test import prove_device
from mindrl.config.placement import Pool, token_budget
from mindrl.stages.inputs import Inputs
from mindrl.training.checkpoints import RunState, role_folder
from mindrl.training.role import RoleHandle
from mindrl.training.spec import EngineSpec, Weights
from patches import Device

log = logging.getLogger("mindrl")
TRAINED = ("actor", "critic")


def _locate(weights: Weights, cluster: Cluster, remote: bool) -> Weights:
    """Download and check the weights here, unless each node has to find its own."""
    folder = Path(weights.location).expanduser()
    if remote and not folder.is_dir():
        return weights
    if not cluster.shares_storage:
        return replace(weights, partial=True)
    folder = find_model(weights.location)
    source = open_checkpoint(folder, weights.model)
    for note in source.notes + ["its prediction layer is not trained, and will not be exported"] * bool(source.carried):
        log.warning("%s: %s", weights.location, note)
    return replace(weights, location=str(folder.resolve()))


def locate_all(inputs: Inputs, cluster: Cluster, checkpoint: Path | None) -> dict[str, Weights]:
    """The weights of the roles that get them neither from a checkpoint nor from the actor."""
    fresh = {
        name: w for name, w in inputs.weights.items() if name != "sampler" and not (checkpoint and name in TRAINED)
    }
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


def _saved_weights(role: RoleHandle, checkpoint: Path, state: RunState, cluster: Cluster) -> Weights:
    folder = cluster.path_for_workers(role_folder(checkpoint, role.name))
    same_layout = state.roles[role.name]["layout"] == str(role.parallel.layout)
    own = role.rank_folders() if same_layout else ["mp_rank_*"] * role.workers.size
    cluster.provide(folder, role.workers, [f"*/{name}/*" for name in own])
    return Weights(str(folder / iteration_name(state.step)), read_model_config(folder), not cluster.shares_storage)


def _add_engine(role: RoleHandle) -> Pending:
    return role.workers.submit(None, "add_engine", [(role.name, role.spec)] * role.workers.size)


def _served_sampler(inputs: Inputs, workers: WorkerGroup, dtype: str) -> RoleHandle:
    rollout = inputs.recipe.rollout.model_copy(update={"max_model_len": inputs.sampling_context})
    dtype = dtype if rollout.dtype == "auto" else rollout.dtype
    spec = EngineSpec(inputs.recipe.sampler, inputs.models["actor"], None, dtype, False, rollout.temperature or 1.0)
    where = (
        ", ".join(rollout.urls)
        or f"{workers.size} device(s) (tp={rollout.parallel.tp} pp={rollout.parallel.pp} ep={rollout.parallel.ep})"
    )
    log.info("sampler: %s, %s on %s", rollout.engine, dtype, where)
    return RoleHandle("sampler", replace(spec, rollout=rollout), workers)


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
        roles["sampler"] = _served_sampler(inputs, workers.get("sampler", workers["actor"]), dtype)
        loading.append(_add_engine(roles["sampler"]))
    for name, role in inputs.roles.items():
        if name in roles:
            continue
        spec = EngineSpec(
            role,
            inputs.models[name],
            weights.get(name),
            dtype,
            training and name in TRAINED,
            recipe.rollout.temperature or 1.0,
        )
        budget = token_budget(role, spec.model.shape, device.name == "cpu")
        if role.max_tokens_per_micro_batch == "auto":
            budget = state.token_budgets.setdefault(
                f"{name} {device.name} tp={role.parallel.tp} cp={role.parallel.cp}", budget
            )
        spec = replace(spec, token_budget=budget, replays_routes=name == "actor" and recipe.rollout.replay_routes)
        handle = roles[name] = RoleHandle(name, spec, workers[name])
        if checkpoint and name in TRAINED:
            handle.spec = replace(spec, weights=_saved_weights(handle, checkpoint, state, cluster))
        loading.append(_add_engine(handle))
        if checkpoint and name in TRAINED and training:
            folder = cluster.path_for_workers(role_folder(checkpoint, name))
            loading.append(handle.everywhere("load_optimizer", folder, state.step, state.roles[name]))
        parallel = role.parallel
        log.info(
            "%s: %s, %s on %d %s (dp=%d cp=%d %s), %d tokens a micro-batch",
            *(name, spec.model.family.model_type, dtype, handle.workers.size, device.name, handle.dp, parallel.cp),
            *(parallel.layout, budget),
        )
    for pending in loading:
        pending.result()
    return roles
