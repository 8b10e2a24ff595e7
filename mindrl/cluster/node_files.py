"""Files of nodes that share no storage. Copies go from node to node in bounded parts."""

import os
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from checkpoint_convert.written import naming
from mindrl.errors import WorkerError, one_line

_PART = 64 * 2**20
DRIVER = "driver"


def _list(folder: Path) -> dict[str, int]:
    """The size of each whole file under `folder`, by its relative path."""
    files = (path for path in folder.rglob("*") if path.is_file() and ".incoming" not in path.name)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _read(path: Path, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(_PART)


def _append(path: Path, node: str, offset: int, size: int, data: bytes) -> None:
    """Write one part of a file of `size` bytes. The file takes its real name with its last part."""
    incoming = path.with_name(f"{path.name}.incoming-{node}")
    incoming.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), open(incoming, "ab" if offset else "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if offset + len(data) >= size:
        incoming.rename(path)


def _on(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function on a Ray node, or here for `DRIVER`, and return a Ray reference to its result."""
    if node == DRIVER:
        return ray.put(function(*(ray.get(item) if isinstance(item, ray.ObjectRef) else item for item in arguments)))
    placed = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=placed).remote(*arguments)


def _all_nodes() -> list[str]:
    return [DRIVER, *(node["NodeID"] for node in ray.nodes() if node["Alive"])]


def on_every_node(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Call a module's function in the driver and on each live Ray node, and return the results in that order."""
    try:
        # The driver first: its folder may be a node's too.
        return ray.get([_on(node, function, *arguments) for node in _all_nodes()])
    except ray.exceptions.RayTaskError:
        raise  # the function's own error
    except ray.exceptions.RayError as error:
        raise WorkerError(f"a node was lost while its files were needed: {one_line(str(error), 200)}") from error


def copy_missing(folder: Path, wanted: Mapping[str, Sequence[str]]) -> None:
    """Give each node the files in `folder` that match its glob patterns, from whichever node has them.

    The keys of `wanted` are Ray's node ids, or `DRIVER`.
    """
    nodes = _all_nodes()
    held = dict(zip(nodes, ray.get([_on(node, _list, folder) for node in nodes]), strict=True))
    owners = {name: node for node in nodes for name in held[node]}
    # For each node, the (file name, owner, offset) of every part that it lacks.
    parts: dict[str, list[tuple[str, str, int]]] = {node: [] for node in wanted}
    for node, patterns in wanted.items():
        for name, owner in owners.items():
            if name not in held[node] and any(fnmatchcase(name, pattern) for pattern in patterns):
                size = max(held[owner][name], 1)  # an empty file has one part too
                parts[node] += [(name, owner, offset) for offset in range(0, size, _PART)]

    def start_copy(node: str, name: str, owner: str, offset: int) -> Any:
        data = _on(owner, _read, folder / name, offset)
        return _on(node, _append, folder / name, node, offset, held[owner][name], data)

    # One part at a time for each node, and all nodes at once.
    for turn in range(max(map(len, parts.values()))):
        ray.get([start_copy(node, *queue[turn]) for node, queue in parts.items() if turn < len(queue)])
