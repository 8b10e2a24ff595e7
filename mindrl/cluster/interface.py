"""What the driver needs of a cluster, whether that is this process or many nodes."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mindrl.config.placement import Pool
from mindrl.config.schema import Parallel
from mindrl.protocol.calls import Pending, WorkerGroup
from mindrl.protocol.worker import Rendezvous
from mindrl.roles import Role


def by_layout(pool: Pool) -> list[tuple[Parallel, list[Role]]]:
    """A pool's roles, grouped by layout. Megatron's parallel state is global, so only these can share processes."""
    groups: dict[tuple[int, ...], tuple[Parallel, list[Role]]] = {}
    for role, config in pool.roles.items():
        _, roles = groups.setdefault(config.parallel.process_key, (config.parallel, []))
        roles.append(role)
    return list(groups.values())


def remove_tree(path: Path) -> None:
    """Delete a folder with its contents, as far as that can be done. It need not exist."""
    shutil.rmtree(path, ignore_errors=True)


def move_tree(source: Path, destination: Path) -> None:
    """Move a file or a folder, if this file system has it, and make the destination's parent."""
    if os.path.lexists(source):
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, destination)


class Cluster(ABC):
    """Starts a run's workers, and manages files on their nodes.

    The file methods act on every node. As written here, they suit nodes that share the driver's storage.
    """

    shares_storage = True
    # What is left of `run.max_restarts`, for engine replicas and for the whole run alike.
    restarts_left = 0

    @abstractmethod
    def start(self, pools: Sequence[Pool]) -> dict[Role, WorkerGroup]:
        """Start the pools' workers, join them in their process groups, and return each role's group."""

    @abstractmethod
    def close(self) -> None:
        """End the workers, and give back whatever was started or reserved for them."""

    def replace_workers(self, workers: WorkerGroup, world: Sequence[int]) -> Pending[None] | None:
        """Kill the ranks of one of a pool's `worlds`, and start new ones in their places, with no engines.

        Returns the call in which they join their process groups, or None if the cluster has no place for them.
        """
        return None

    def keep_logs(self, folder: Path, claim: Callable[[Path], object] | None = None) -> None:  # noqa: B027
        """Say, before `start`, where the workers' logs belong. `claim` is called with each before it is written."""

    def rendezvous(self, workers: WorkerGroup) -> Rendezvous:
        """A rendezvous for a new process group of these workers and any others."""
        return None

    def path_for_workers(self, path: Path) -> Path:
        """`path` as the workers should be given it: absolute on shared storage, and otherwise unchanged."""
        return path.resolve() if self.shares_storage else path

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call a module's function once for each file system, the driver's first, and return the results."""
        return [function(*arguments)]

    def remove(self, path: Path) -> None:
        """Delete a folder on every node."""
        self.on_every_node(remove_tree, path)

    def move(self, source: Path, destination: Path) -> None:
        """Move a file or a folder on every node that has it."""
        self.on_every_node(move_tree, source, destination)

    def provide(self, folder: Path, workers: WorkerGroup, patterns: Sequence[Sequence[str]]) -> None:  # noqa: B027
        """Bring to each rank's node the files in `folder` that match one of that rank's glob patterns."""

    def gather(self, folder: Path, patterns: Sequence[str]) -> None:  # noqa: B027
        """Bring to the driver, from any node, the files in `folder` that match one of the glob patterns."""
