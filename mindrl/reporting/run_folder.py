"""The files of a run, apart from its checkpoints' contents."""

import fcntl
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from mindrl.data.formats.jsonl import read_records
from mindrl.data.sample import Sample
from mindrl.errors import InputError
from mindrl.reporting.sample_records import step_record
from mindrl.text_files import write_atomically

log = logging.getLogger("mindrl")
WORKER_LOGS = "worker_logs"
OUTPUTS = (
    *("recipe.yaml", "metrics.jsonl", "samples.jsonl", "train.log", "checkpoints", "rollouts", "profiles"),
    *("adapter", "hf", "report", "evaluations", "tensorboard", "wandb", WORKER_LOGS),
)
_SAMPLES_VERSION = 1


def _rows(path: Path) -> list[dict[str, Any]]:
    return list(read_records(path)) if path.exists() else []


def _as_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.worker_logs = path, path / WORKER_LOGS
        # A run that restarts itself before its first checkpoint starts afresh, but its messages have named its logs.
        self.keeps_worker_logs = False
        self.metrics_file, self.samples_file = path / "metrics.jsonl", path / "samples.jsonl"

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

    def evaluation_file(self, step: int) -> Path:
        """Where the responses of the evaluation at `step` are to be written."""
        return self.path / "evaluations" / f"step_{step:07d}.jsonl"

    def add_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with open(self.metrics_file, "a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def metrics(self) -> list[dict[str, Any]]:
        return _rows(self.metrics_file)

    def add_best_and_worst(self, step: int, samples: Sequence[Sample], hide: Callable[[str], str]) -> None:
        if row := step_record(samples, hide):
            with open(self.samples_file, "a") as file:
                file.write(_as_lines([{"version": _SAMPLES_VERSION, "step": step, **row}]))

    def best_and_worst(self) -> list[dict[str, Any]]:
        rows = _rows(self.samples_file)
        if any(row.get("version") != _SAMPLES_VERSION for row in rows):
            raise InputError(f"{self.samples_file} is not of format version {_SAMPLES_VERSION}; upgrade mindrl")
        return rows

    def rewind(self, step: int) -> None:
        """Drop the records of later steps, which are about to be made again."""
        for path in filter(Path.exists, (self.metrics_file, self.samples_file)):
            write_atomically(path, _as_lines(row for row in _rows(path) if row["step"] <= step))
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
            for path in filter(Path.exists, (self.metrics_file, self.samples_file)):
                (target / path.name).write_text(_as_lines(_rows(path)))
            items = [*later, self.path / "hf", self.path / "adapter"]
        else:
            items = [self.path / name for name in OUTPUTS if not (name == WORKER_LOGS and self.keeps_worker_logs)]
        if keep_through or any(item.exists() for item in items):
            for item in items:
                move(item, target / item.relative_to(self.path))
            log.info("moved the earlier run's files to %s", target)
