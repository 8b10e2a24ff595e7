"""TensorBoard and Weights & Biases. Each has a thread, so that neither a fault nor a hang stops a run."""

import logging
import math
import os
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from queue import SimpleQueue
from typing import Any

from mindrl.config.schema import Recipe
from mindrl.config.secrets import stored_values
from mindrl.reporting.run_folder import RunFolder

log = logging.getLogger("mindrl")

_CLOSING_SECONDS = 120.0
Steps = Iterable[tuple[int, dict[str, float]]]


def _to_tensorboard(steps: Steps, recipe: Recipe, folder: RunFolder, done: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with folder.recording_new_entries("tensorboard") as path:
        # Hides the steps that a resumed run makes again.
        writer = SummaryWriter(str(path), purge_step=done + 1 if done else None)
    with writer:
        for step, metrics in steps:
            for key, value in metrics.items():
                writer.add_scalar(key, value, step)
            writer.flush()


def _to_wandb(steps: Steps, recipe: Recipe, folder: RunFolder, done: int) -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    id_file = folder.path / "wandb" / "id.txt"
    if not folder.record.owns(id_file):
        folder.write(id_file, uuid.uuid4().hex[:16])
    # The command line and the working tree, which it would otherwise keep, may hold secrets.
    private = {"console": "off", "x_disable_meta": True, "disable_git": True, "disable_code": True, "quiet": True}
    options: dict[str, Any] = {
        "project": "mindrl",
        "name": folder.path.resolve().name,
        "dir": str(folder.path),
        "resume": "allow",
    }
    options |= {"id": id_file.read_text(), "config": stored_values(recipe), **recipe.run.wandb}
    with folder.recording_new_entries("wandb"):
        run = wandb.init(**{**options, "settings": {**private, **options.get("settings", {})}})
    with run:
        # Its own steps only ever rise, and a resumed run repeats some.
        run.define_metric("*", step_metric="step")
        for step, metrics in steps:
            run.log({"step": step, **metrics})


_SENDERS = {"tensorboard": _to_tensorboard, "wandb": _to_wandb}


class _Tracker(threading.Thread):
    """A thread that sends the steps in its `queue` to the tracker `name`, until it gets None."""

    def __init__(self, name: str, *arguments: Any) -> None:
        super().__init__(name=name, daemon=True)
        self.arguments = arguments
        self.queue = SimpleQueue[Any]()
        self.start()

    def run(self) -> None:
        try:
            _SENDERS[self.name](iter(self.queue.get, None), *self.arguments)
        except (Exception, SystemExit) as error:
            advice = f"; pip install {self.name}" if isinstance(error, ImportError) else ""
            log.warning(
                "the run goes on without %s, which failed (%s: %s)%s", self.name, type(error).__name__, error, advice
            )


class Trackers:
    """The trackers that `run.trackers` names. `done` is the number of steps that a resumed run has made already."""

    def __init__(self, recipe: Recipe, folder: RunFolder, done: int) -> None:
        self.trackers = [_Tracker(name, recipe, folder, done) for name in dict.fromkeys(recipe.run.trackers)]

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Queue a step's finite metrics for each tracker that has not failed. It does not wait."""
        for tracker in filter(_Tracker.is_alive, self.trackers):
            tracker.queue.put((step, {key: value for key, value in metrics.items() if math.isfinite(value)}))

    def close(self) -> None:
        """Let the trackers send what is queued, and wait a limited time for them."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        for tracker in self.trackers:
            tracker.queue.put(None)
        for tracker in self.trackers:
            tracker.join(max(deadline - time.monotonic(), 0))
            if tracker.is_alive():
                log.warning("%s did not finish in %g s; metrics.jsonl has every metric", tracker.name, _CLOSING_SECONDS)
