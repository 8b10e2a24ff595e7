"""What the driver needs of a cluster, whether that is this process or many nodes."""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mindrl.config.placement import Pool
from mindrl.config.schema import Parallel
from mindrl.protocol.calls import WorkerGroup
from mindrl.protocol.worker import Rendezvous
from mindrl.roles import Role


def by_layout(pool: Pool) -> list[tuple[Parallel, list[Role]]]:
    """A pool's roles, grouped by layout. Megatron's parallel state is global, so only these can share processes."""
    groups: dict[tuple[int, ...], tuple[Parallel, list[Role]]] = {}
    for name, role in pool.roles.items():
        groups.setdefault(role.parallel.process_key, (role.parallel, []))[1].append(name)
    return list(groups.values())


def remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def move_tree(source: Path, destination: Path) -> None:
    if os.path.lexists(source):
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, destination)


class Cluster(ABC):
    """The file methods act on every node. As written here, they suit nodes that share the driver's storage."""

    shares_storage = True

    @abstractmethod
    def start(self, pools: Sequence[Pool]) -> dict[Role, WorkerGroup]:
        """Workers for each role, joined in their process groups."""

    @abstractmethod
    def close(self) -> None: ...

    def keep_logs(self, folder: Path, claim: Callable[[Path], object] | None = None) -> None:  # noqa: B027
        """Say, before `start`, where the workers' logs belong. `claim` is called with each before it is written."""

    def rendezvous(self, workers: WorkerGroup) -> Rendezvous:
        """A rendezvous for a new process group of these workers and any others."""
        return None

    def path_for_workers(self, path: Path) -> Path:
        return path.resolve() if self.shares_storage else path

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """Call a module's function once for each file system, the driver's first, and return the results."""
        return [function(*arguments)]

    def remove(self, path: Path) -> None:
        self.on_every_node(remove_tree, path)

    def move(self, source: Path, destination: Path) -> None:
        self.on_every_node(move_tree, source, destination)

    def provide(self, folder: Path, workers: WorkerGroup, patterns: Sequence[str]) -> None:  # noqa: B027
        """Bring to each rank's node the files in `folder` that match that rank's pattern."""

    def gather(self, folder: Path, patterns: Sequence[str]) -> None:  # noqa: B027
        """Bring to the driver the files in `folder` that match."""
