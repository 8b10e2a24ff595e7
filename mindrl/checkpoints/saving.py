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
    def __init__(self, run: Path, inputs: Inputs, roles: Mapping[Role, RoleHandle], cluster: Cluster) -> None:
        self.run, self.inputs, self.cluster, self.settings = run, inputs, cluster, inputs.recipe.run
        self.roles = {role: handle for role, handle in roles.items() if role.is_trained}
        self.last_saved = time.monotonic()
        own = checkpoints.own_checkpoints(run)
        self.kept = {path: self._value(state) for path, state in own.complete.items()}
        # From here on, a folder that appears in checkpoints/ is not this run's.
        with naming(run / checkpoints.RECORD_FILE):
            own.record.write(run)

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
        gone = [path for name in record.saves if not os.path.lexists(path := checkpoint.with_name(name))]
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
        own = checkpoints.own_checkpoints(self.run)
        values = {path: self._value(state) for path, state in own.complete.items()}
        best = checkpoints.best_checkpoint(values, self.settings.best_mode)
        newest = sorted(values)[-self.settings.keep_checkpoints :]
        self.kept = {path: value for path, value in values.items() if path == best or path in newest}
        # With its state unreadable, a damaged one may have been the best.
        candidates = [*values, *([] if self.settings.best_metric else own.damaged)]
        old = [path for path in candidates if path not in self.kept and path.name not in own.record.brought]
        for path in old:
            self._remove(path)
        remaining = {path.name for path in own.all if path not in old}
        own.record.saves = {name: save_id for name, save_id in own.record.saves.items() if name in remaining}
        own.record.write(self.run)

    def _remove(self, checkpoint: Path) -> None:
        self.cluster.on_every_node(remove_checkpoint, checkpoint, self.inputs.tokenizer_folder)
