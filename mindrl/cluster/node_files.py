"""Files of nodes that share no storage. Copies go from node to node in bounded parts."""

import os
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from checkpoint_convert.written import naming

_PART = 64 * 2**20
DRIVER = "driver"


def _list(folder: Path) -> dict[str, int]:
    files = (path for path in folder.rglob("*") if path.is_file() and ".incoming" not in path.name)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def _read(path: Path, offset: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(_PART)


def _append(path: Path, node: str, offset: int, size: int, data: bytes) -> None:
    incoming = path.with_name(f"{path.name}.incoming-{node}")
    incoming.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), open(incoming, "ab" if offset else "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if offset + len(data) >= size:
        incoming.rename(path)


def _on(node: str, function: Callable[..., Any], *arguments: Any) -> Any:
    if node == DRIVER:
        return ray.put(function(*(ray.get(item) if isinstance(item, ray.ObjectRef) else item for item in arguments)))
    placed = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=placed).remote(*arguments)


def _all_nodes() -> list[str]:
    return [DRIVER, *(node["NodeID"] for node in ray.nodes() if node["Alive"])]


def on_every_node(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    # The driver first: its folder may be a node's too.
    return ray.get([_on(node, function, *arguments) for node in _all_nodes()])


def copy_missing(folder: Path, wanted: Mapping[str, Sequence[str]]) -> None:
    """Give each node the files in `folder`, from whichever node has them, that match its patterns."""
    nodes = _all_nodes()
    held = dict(zip(nodes, ray.get([_on(node, _list, folder) for node in nodes]), strict=True))
    owners = {name: node for node in nodes for name in held[node]}
    parts = {
        node: [
            (name, owner, offset)
            for name, owner in owners.items()
            if name not in held[node] and any(fnmatchcase(name, pattern) for pattern in patterns)
            for offset in range(0, held[owner][name] or 1, _PART)
        ]
        for node, patterns in wanted.items()
    }
    # One part at a time for each node, and all nodes at once.
    for turn in range(max(map(len, parts.values()))):
        ray.get(
            [
                _on(
                    node,
                    _append,
                    folder / name,
                    node,
                    offset,
                    held[owner][name],
                    _on(owner, _read, folder / name, offset),
                )
                for node, queue in parts.items()
                for name, owner, offset in queue[turn : turn + 1]
            ]
        )
