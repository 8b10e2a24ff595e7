"""The ranks' part in a checkpoint, as the driver sees it: who writes what, and whether they have."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from checkpoint_convert.formats.megatron_folder import iteration_name
from checkpoint_convert.formats.run_files import UNFINISHED_SUFFIX
from mindrl.checkpoints.ownership import plan_checkpoint
from mindrl.checkpoints.state import role_folder
from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.protocol.calls import wait_for_all
from mindrl.protocol.engines import TrainingEngine
from mindrl.roles import Role

log = logging.getLogger("mindrl")
# Of a machine's available memory, the most that its ranks' copies of their state may take.
_MEMORY_FOR_COPIES = 0.5


def _existing(paths: Sequence[Path]) -> list[Path]:
    return [path for path in paths if os.path.exists(path)]


def _bytes_so_far(paths: Sequence[Path]) -> int:
    total = 0
    for path in paths:
        for name in (f"{path}{UNFINISHED_SUFFIX}", path):
            with suppress(FileNotFoundError):
                total += os.path.getsize(name)
    return total


class RankWrites:
    """Has the ranks of the trained roles write their shares of a checkpoint, one checkpoint at a time."""

    def __init__(self, roles: Mapping[Role, RoleHandle], cluster: Cluster) -> None:
        self.roles, self.cluster = roles, cluster
        self.plans = {}
        for role, handle in roles.items():
            held = handle.engine.call(TrainingEngine.state_parts).result()
            plan = self.plans[role] = plan_checkpoint((handle.spec.adapters or handle.spec).model, held)
            handle.engine.call_each(TrainingEngine.own_parts, [(own,) for own in plan.own_parts]).result()
        self.index_texts = {role: plan.index.as_json() for role, plan in self.plans.items()}
        # Whether the ranks have a copy of their state in host memory. None until one is first wanted.
        self._has_copies: bool | None = None

    def reserve_host_copies(self) -> bool:
        """Have the ranks reserve host memory for writing in the background. Returns False if there is too little."""
        if self._has_copies is None:
            self._has_copies = self._copies_fit()
            if self._has_copies:
                wait_for_all([handle.engine.call(TrainingEngine.reserve_host_copy) for handle in self.roles.values()])
        return self._has_copies

    def _copies_fit(self) -> bool:
        needed = Counter[str]()
        available = {}
        for role, handle in self.roles.items():
            machines = handle.engine.call(TrainingEngine.host_memory).result()
            for (host, memory), size in zip(machines, self.plans[role].own_bytes, strict=True):
                needed[host] += size
                available[host] = memory
        for host, size in needed.items():
            if size > _MEMORY_FOR_COPIES * available[host]:
                log.warning(
                    "training waits while each checkpoint is written: to write it in the background, %s would need "
                    "%.1f GB for a copy of its ranks' state, and has %.1f GB available",
                    host,
                    size / 1e9,
                    available[host] / 1e9,
                )
                return False
        return True

    def _iteration(self, checkpoint: Path, role: Role, step: int) -> Path:
        return self.cluster.path_for_workers(role_folder(checkpoint, role)) / iteration_name(step)

    def start(self, checkpoint: Path, step: int, in_background: bool) -> dict[Role, dict[str, float] | None]:
        """Start the writes, and return each role's loss scale once the ranks may train again."""
        calls = {
            role: handle.engine.call(TrainingEngine.save, self._iteration(checkpoint, role, step), in_background)
            for role, handle in self.roles.items()
        }
        return {role: call.result()[0] for role, call in calls.items()}

    def have_ended(self, waits: bool) -> bool:
        """Whether every rank has written its files. If one has failed, it waits for the rest and raises its OSError."""
        calls = {role: handle.engine.call(TrainingEngine.write_status, waits) for role, handle in self.roles.items()}
        statuses = {(role, rank): one for role, call in calls.items() for rank, one in enumerate(call.result())}
        for (role, rank), status in statuses.items():
            if status.error and not waits:
                return self.have_ended(waits=True)
            if status.error:
                error = status.error
                raise OSError(error.errno, f"{role} rank {rank}: {error.strerror or error}", error.filename)
        return all(status.has_ended for status in statuses.values())

    def files(self, checkpoint: Path, step: int) -> list[Path]:
        """The files that the ranks write. Each gets its name only once it is whole and on disk."""
        names = {role: plan.index.files(iteration_name(step)) for role, plan in self.plans.items()}
        return [role_folder(checkpoint, role) / name for role in names for name in names[role]]

    @property
    def largest_share(self) -> int:
        """The most bytes that one rank writes of a role."""
        return max(size for plan in self.plans.values() for size in plan.own_bytes)

    def progress(self, files: Sequence[Path]) -> list[int]:
        """The bytes of `files` that each node has so far. It calls no rank."""
        return self.cluster.on_every_node(_bytes_so_far, files)

    def missing(self, files: Sequence[Path]) -> list[Path]:
        """Those of `files` that no node has yet. It calls no rank, so any thread may ask while they train."""
        found = {path for of_node in self.cluster.on_every_node(_existing, files) for path in of_node}
        return [path for path in files if path not in found]
