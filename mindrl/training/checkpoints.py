"""A run's checkpoints. One is complete when it has its state.json, which is written last and removed first."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from checkpoint_convert.destination import flush_to_disk
from checkpoint_convert.model_config import read_json
from mindrl.errors import InputError
from mindrl.text_files import write_atomically

FORMAT_VERSION = 1
STATE_FILE = "state.json"


@dataclass
class RunState:
    """All that a run needs, besides tensors, to continue exactly."""

    step: int = 0
    data_position: int = 0
    kl_coef: float = 0.0
    # By trained role: `applied_updates`, `loss_scale` and `layout`.
    roles: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Choices made automatically. The budgets are of micro-batches, and of the native sampler's KV cache.
    gemm: str | None = None
    token_budgets: dict[str, int] = field(default_factory=dict)
    # The step's metrics, and what the run was made from.
    metrics: dict[str, float] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    data_fingerprint: str | None = None

    @property
    def actor_version(self) -> int:
        """The updates that the actor's weights have had."""
        return self.roles["actor"]["applied_updates"]


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:07d}"


def role_folder(checkpoint: Path, role: str) -> Path:
    """The actor's weights are at the top, so that a checkpoint also serves as a model folder."""
    return checkpoint if role == "actor" else checkpoint / role


def commit(checkpoint: Path, state: RunState) -> None:
    flush_to_disk(checkpoint)
    write_atomically(checkpoint / STATE_FILE, json.dumps({"version": FORMAT_VERSION, **asdict(state)}, indent=1))
    flush_to_disk(checkpoint.parent, recursive=False)
    flush_to_disk(checkpoint, recursive=False)


def read_state(checkpoint: Path) -> RunState:
    content = read_json(checkpoint / STATE_FILE)
    if (version := content.pop("version", None)) != FORMAT_VERSION:
        raise InputError(
            f"{checkpoint} has format version {version}; this release reads {FORMAT_VERSION}: upgrade mindrl"
        )
    return RunState(**content)


def complete_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path.parent for path in run.glob(f"checkpoints/step_*/{STATE_FILE}"))


def find_checkpoint(path: Path) -> Path:
    """`path` if it is a checkpoint, or the last one of the run that it is."""
    if (path / STATE_FILE).exists():
        return path
    if found := complete_checkpoints(path):
        return found[-1]
    raise InputError(f"{path} is not a complete checkpoint, nor a run that has one")


def best_checkpoint(values: Mapping[Path, float | None], mode: str) -> Path | None:
    known = {path: value for path, value in values.items() if value is not None}
    return (max if mode == "max" else min)(known, key=known.__getitem__) if known else None
