"""Saving a run: checkpoints, and which of them to keep."""

import logging
import os
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from checkpoint_convert.files.checksums import write_checksums
from checkpoint_convert.formats.megatron_folder import new_iteration_folder
from checkpoint_convert.model_files import write_model_files
from checkpoint_convert.written import naming
from mindrl.checkpoints import state as checkpoints
from mindrl.checkpoints.files import remove_checkpoint, tensor_files
from mindrl.checkpoints.serving_files import write_serving_files
from mindrl.checkpoints.state import RunState
from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.inputs.inputs import Inputs
from mindrl.protocol.engines import TrainingEngine
from mindrl.roles import Role

log = logging.getLogger("mindrl")
_DEFAULT_INTERVAL_SECONDS = 30 * 60


class Saver:
    """Decides when a run saves, has the trained roles write each checkpoint, and deletes those no longer kept."""

    def __init__(self, run: Path, inputs: Inputs, roles: Mapping[Role, RoleHandle], cluster: Cluster) -> None:
        self.run = run
        self.inputs = inputs
        self.cluster = cluster
        self.settings = inputs.recipe.run
        self.roles = {role: handle for role, handle in roles.items() if role.is_trained}
        self.last_saved = time.monotonic()
        own = checkpoints.own_checkpoints(run)
        self.kept = {path: self._metric(state) for path, state in own.complete.items()}
        # From here on, a folder that appears in checkpoints/ is not this run's.
        with naming(run / checkpoints.RECORD_FILE):
            own.record.write(run)

    def _metric(self, state: RunState) -> float | None:
        """The value of `run.best_metric` at a state's step, if it has one."""
        return state.metrics.get(self.settings.best_metric or "")

    def is_due(self, state: RunState) -> bool:
        """Whether to save after `state.step`: if it is the best so far, the last, or on `run.save_interval`.

        With no interval, a save is due every half hour.
        """
        folder = checkpoints.checkpoint_folder(self.run, state.step)
        best = checkpoints.best_checkpoint({**self.kept, folder: self._metric(state)}, self.settings.best_mode)
        if best == folder or state.step == self.settings.steps:
            return True
        if self.settings.save_interval:
            return state.step % self.settings.save_interval == 0
        return time.monotonic() - self.last_saved > _DEFAULT_INTERVAL_SECONDS

    def save(self, state: RunState) -> Path:
        """Write the checkpoint of `state.step`, then delete those that are no longer kept. Returns its folder."""
        checkpoint = checkpoints.checkpoint_folder(self.run, state.step)
        state.save_id = uuid.uuid4().hex
        with naming(checkpoint):
            self._claim(checkpoint, state.save_id)
            try:
                checkpoints.begin(checkpoint)
                self._write(checkpoint, state)
            except OSError:
                with suppress(OSError):
                    self._remove(checkpoint)  # gives a full disk its room back
                raise
            checkpoints.commit(checkpoint, state)
            self.last_saved = time.monotonic()
            self._prune()
        return checkpoint

    def _claim(self, checkpoint: Path, save_id: str) -> None:
        """Clear away unfinished saves, free the name, and record it as the run's before anything is written there."""
        own = checkpoints.own_checkpoints(self.run)
        record = own.record
        # What is gone from the driver's disk may still be on other nodes.
        recorded = [checkpoint.with_name(name) for name in record.saves]
        gone = [path for path in recorded if not os.path.lexists(path)]
        for path in (*own.unfinished, *gone):
            if path.name not in record.brought:
                self._remove(path)
        aside = checkpoint.with_name(f"{checkpoint.name}.moved-{save_id[:6]}")
        if os.path.lexists(checkpoint):
            log.warning("%s has the name of the next checkpoint; it is now %s", checkpoint, aside)
        self.cluster.move(checkpoint, aside)
        record.saves[checkpoint.name] = save_id
        record.brought = [name for name in record.brought if name != checkpoint.name]
        record.write(self.run)

    def _write(self, checkpoint: Path, state: RunState) -> None:
        """Write each role's small files from here, and its tensors from its ranks. Notes what they did in `state`."""
        folders = {role: checkpoints.role_folder(checkpoint, role) for role in self.roles}
        # Before the ranks write, so that these are the only files to list. The actor's folder holds the critic's.
        for role, handle in self.roles.items():
            new_iteration_folder(folders[role], state.step)
            write_model_files(self.inputs.tokenizer_folder, folders[role], handle.spec.model, handle.spec.dtype)
            if role is Role.ACTOR:
                write_serving_files(folders[role], self.inputs)
            written = (path for path in folders[role].rglob("*") if path.is_file())
            write_checksums(folders[role], (path for path in written if path.name != checkpoints.UNFINISHED_FILE))
        writing = {
            role: handle.engine.call(TrainingEngine.save, self.cluster.path_for_workers(folders[role]), state.step)
            for role, handle in self.roles.items()
        }
        for role, handle in self.roles.items():
            state.roles[role].update(loss_scale=writing[role].result()[0], layout=handle.layout_name)
        state.tensor_file_count = len(tensor_files(checkpoint)) if self.cluster.shares_storage else None

    def _prune(self) -> None:
        """Delete the run's checkpoints, except the newest `run.keep_checkpoints`, the best, and those brought in."""
        own = checkpoints.own_checkpoints(self.run)
        values = {path: self._metric(state) for path, state in own.complete.items()}
        best = checkpoints.best_checkpoint(values, self.settings.best_mode)
        newest = sorted(values)[-self.settings.keep_checkpoints :]
        self.kept = {path: value for path, value in values.items() if path == best or path in newest}
        candidates = list(values)
        # With its state unreadable, a damaged one may have been the best.
        if not self.settings.best_metric:
            candidates += own.damaged
        old = [path for path in candidates if path not in self.kept and path.name not in own.record.brought]
        for path in old:
            self._remove(path)
        remaining = {path.name for path in own.all if path not in old}
        own.record.saves = {name: save_id for name, save_id in own.record.saves.items() if name in remaining}
        own.record.write(self.run)

    def _remove(self, checkpoint: Path) -> None:
        self.cluster.on_every_node(remove_checkpoint, checkpoint, self.inputs.tokenizer_folder)
