"""Saving a run: checkpoints, and which of them to keep."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from checkpoint_convert.formats.megatron_folder import new_iteration_folder
from checkpoint_convert.model_files import write_model_files
from mindrl.cluster.interface import Cluster
from mindrl.config.placement import TRAINED
from mindrl.stages.inputs import Inputs
from mindrl.training import checkpoints
from mindrl.training.checkpoints import RunState
from mindrl.training.role import RoleHandle

log = logging.getLogger("mindrl")
_DEFAULT_INTERVAL_SECONDS = 30 * 60


class Saver:
    def __init__(self, run: Path, inputs: Inputs, roles: Mapping[str, RoleHandle], cluster: Cluster) -> None:
        self.run, self.inputs, self.cluster, self.settings = run, inputs, cluster, inputs.recipe.run
        self.roles = {name: role for name, role in roles.items() if name in TRAINED}
        self.last_saved = time.monotonic()
        saved = checkpoints.complete_checkpoints(run)
        self.kept = {path: self._value(checkpoints.read_state(path)) for path in saved}

    def _value(self, state: RunState) -> float | None:
        return state.metrics.get(self.settings.best_metric or "")

    def is_due(self, state: RunState) -> bool:
        folder, interval = checkpoints.checkpoint_folder(self.run, state.step), self.settings.save_interval
        is_best = (
            checkpoints.best_checkpoint({**self.kept, folder: self._value(state)}, self.settings.best_mode) == folder
        )
        by_clock = not interval and time.monotonic() - self.last_saved > _DEFAULT_INTERVAL_SECONDS
        return is_best or by_clock or state.step == self.settings.steps or bool(interval and state.step % interval == 0)

    def save(self, state: RunState) -> Path:
        checkpoint = checkpoints.checkpoint_folder(self.run, state.step)
        self._remove(checkpoint)  # what a killed run may have left
        folders = {name: checkpoints.role_folder(checkpoint, name) for name in self.roles}
        writing = {
            name: role.everywhere("save", self.cluster.path_for_workers(folders[name]), state.step)
            for name, role in self.roles.items()
        }
        for name, role in self.roles.items():
            state.roles[name].update(loss_scale=writing[name].result()[0], layout=role.layout_name)
            new_iteration_folder(folders[name], state.step)
            write_model_files(self.inputs.tokenizer_folder, folders[name], role.spec.model, role.spec.dtype)
        checkpoints.commit(checkpoint, state)
        self.last_saved, self.kept[checkpoint] = time.monotonic(), self._value(state)
        self._prune()
        return checkpoint

    def _prune(self) -> None:
        best = checkpoints.best_checkpoint(self.kept, self.settings.best_mode)
        newest = sorted(self.kept)[-self.settings.keep_checkpoints :]
        self.kept = {path: value for path, value in self.kept.items() if path == best or path in newest}
        for path in self.run.glob("checkpoints/step_*"):
            if path not in self.kept:
                self._remove(path)

    def _remove(self, checkpoint: Path) -> None:
        (checkpoint / checkpoints.STATE_FILE).unlink(missing_ok=True)
        self.cluster.remove(checkpoint)
