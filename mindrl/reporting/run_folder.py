"""The files of a run, apart from its checkpoints' contents."""

import fcntl
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from mindrl.errors import InputError
from mindrl.training.checkpoints import write_atomically

log = logging.getLogger("mindrl")
OUTPUTS = ("recipe.yaml", "metrics.jsonl", "train.log", "checkpoints", "rollouts", "profiles", "adapter", "hf")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics_file = path / "metrics.jsonl"

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = open(self.path / ".lock", "w")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"run.dir: cannot write to {self.path}: {error.strerror}") from None
        with lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise InputError(f"another run is using {self.path}; set run.dir to another folder") from None
            except OSError:
                log.warning("%s cannot be locked, so a second run in it would go unnoticed", self.path)
            yield

    def rollouts_file(self, step: int) -> Path:
        return self.path / "rollouts" / f"step_{step:07d}.jsonl"

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with open(self.metrics_file, "a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def metrics(self) -> list[dict[str, Any]]:
        # A kill may have cut the last line short.
        lines = self.metrics_file.read_text().splitlines(keepends=True) if self.metrics_file.exists() else []
        return [json.loads(line) for line in lines if line.endswith("}\n")]

    def rewind(self, step: int) -> None:
        """Drop the records of later steps, which are about to be made again."""
        write_atomically(
            self.metrics_file, "".join(json.dumps(row) + "\n" for row in self.metrics() if row["step"] <= step)
        )
        for path in self.path.glob("rollouts/step_*.jsonl"):
            if path > self.rollouts_file(step):
                path.unlink()

    def set_aside(self, move: Callable[[Path, Path], None], keep_through: Path | None = None) -> None:
        """Move an earlier run's files to `previous/N`: all, or what came after the checkpoint `keep_through`."""
        target = next(path for number in count(1) if not (path := self.path / "previous" / str(number)).exists())
        if keep_through:
            step = keep_through.name
            later = [path for path in self.path.glob("*/step_*") if path.stem > step]
            target.mkdir(parents=True)
            (target / self.metrics_file.name).write_text("".join(json.dumps(row) + "\n" for row in self.metrics()))
            items = [*later, self.path / "hf", self.path / "adapter"]
        else:
            items = [self.path / name for name in OUTPUTS]
        if keep_through or any(item.exists() for item in items):
            for item in items:
                move(item, target / item.relative_to(self.path))
            log.info("moved the earlier run's files to %s", target)
