"""Starting a role's engine on its ranks, from its model's path or from a checkpoint."""

from dataclasses import replace
from pathlib import Path

from checkpoint_convert.formats.blocks import block_folder_name
from checkpoint_convert.formats.megatron_folder import iteration_name
from checkpoint_convert.formats.mp_rank_writer import rank_folder_name
from checkpoint_convert.layout import Rank
from mindrl.checkpoints.state import RunState, role_folder
from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.models import as_saved
from mindrl.protocol.calls import Pending, on_workers
from mindrl.protocol.engines import TrainingEngine
from mindrl.protocol.specs import Weights
from mindrl.protocol.worker import WorkerInterface


def _rank_folders(handle: RoleHandle) -> list[str]:
    if handle.spec.role_config.backend == "fsdp2":
        return [block_folder_name(rank) for rank in range(handle.workers.size)]
    layout = handle.parallel.layout
    stage_size = handle.workers.size // layout.pp
    folders = []
    for rank in range(handle.workers.size):
        place = Rank(tp=rank % layout.tp, pp=rank // stage_size, ep=rank // layout.etp % layout.ep)
        folders.append(rank_folder_name(layout, place))
    return folders


def _add_engine(handle: RoleHandle) -> Pending[None]:
    return on_workers(handle.workers).call(WorkerInterface.add_engine, handle.role, handle.spec)


def start_loading(
    handle: RoleHandle, checkpoint: Path | None, state: RunState, cluster: Cluster
) -> list[Pending[None]]:
    """Have a role's ranks build its engine, and load it. A trained role goes on from `checkpoint`, if there is one."""
    if not (checkpoint and handle.role.is_trained):
        return [_add_engine(handle)]
    spec, folder = handle.spec, cluster.path_for_workers(role_folder(checkpoint, handle.role))
    has_own_files = state.roles[handle.role]["layout"] == handle.layout_name and not spec.adapters
    own = _rank_folders(handle) if has_own_files else ["*rank_*"] * handle.workers.size
    cluster.provide(folder, handle.workers, [[f"*/{name}/*"] for name in own])
    iteration = folder / iteration_name(state.step)
    if spec.adapters:
        handle.spec = replace(spec, adapters_location=iteration)
    else:
        weights = Weights(str(iteration), as_saved(spec.model, folder), not cluster.shares_storage)
        handle.spec = replace(spec, weights=weights)
    calls = [_add_engine(handle)]
    if spec.trainable:
        calls.append(handle.engine.call(TrainingEngine.load_optimizer, folder, state.step, state.roles[handle.role]))
    return calls
