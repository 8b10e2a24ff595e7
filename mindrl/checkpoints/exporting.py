"""The final policy as Hugging Face files: `hf/`, and with LoRA also `adapter/`."""

import hashlib
import json
import os
import re
from dataclasses import replace
from pathlib import Path

import torch

from checkpoint_convert.adapters import merged, write_peft
from checkpoint_convert.conversion import convert
from checkpoint_convert.destination import remove_abandoned, whole_or_nothing
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_config import read_json
from checkpoint_convert.model_files import find_model
from checkpoint_convert.target import Target
from mindrl.checkpoints.model_fingerprints import check_models
from mindrl.checkpoints.serving_files import check_served_tokenizer, write_serving_files
from mindrl.checkpoints.state import EXPORT_STEP_FILE, STATE_FILE, read_state
from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.models import as_saved
from mindrl.inputs.inputs import Inputs
from mindrl.reporting.run_folder import RunFolder
from mindrl.roles import Role

_EXPORTS = ("hf", "adapter")
# Tells the exported checkpoint from another of the same step.
_ORIGIN_FILE = "mindrl_export.json"
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "adapter_model.safetensors")


def _origin(checkpoint: Path) -> dict[str, object]:
    return {"version": 1, "state_sha256": hashlib.sha256((checkpoint / STATE_FILE).read_bytes()).hexdigest()}


def exported_files(folder: RunFolder) -> list[Path]:
    """The run's own files in `hf/` and `adapter/`."""
    return [path for name in _EXPORTS for path in folder.record.files(folder.path / name)]


def exported_step(folder: RunFolder) -> int:
    """The step of the run's export, or 0 if it has none."""
    marker = folder.path / "hf" / EXPORT_STEP_FILE
    if not folder.record.owns(marker):
        return 0
    match = re.match(r"step_(\d+)", marker.read_text(errors="replace"))
    return int(match[1]) if match else 0


def _is_foreign(folder: RunFolder, path: Path) -> bool:
    if not path.is_dir():
        return os.path.lexists(path)
    has_config = any((path / name).exists() for name in _CONFIGS)
    is_model = has_config and any((path / name).exists() for name in _WEIGHTS)
    return is_model and not folder.record.files(path)


def foreign_exports(folder: RunFolder, has_adapter: bool) -> list[Path]:
    """`hf` and `adapter`, if they are not folders, or hold a model of someone else's, which must stay in one piece."""
    names = _EXPORTS if has_adapter else ("hf",)
    return [folder.path / name for name in names if _is_foreign(folder, folder.path / name)]


def is_exported(folder: RunFolder, checkpoint: Path) -> bool:
    """Whether the export is of this very checkpoint, and whole. The user may have edited its small files."""
    record = folder.record
    origin = folder.path / "hf" / _ORIGIN_FILE
    if not record.owns(origin) or read_json(origin) != _origin(checkpoint):
        return False
    written = [path for name in _EXPORTS for path in record.names(folder.path / name)]
    return all(record.owns(path) if ".safetensors" in path.name else path.is_file() for path in written)


def export_policy(
    checkpoint: Path, folder: RunFolder, inputs: Inputs, cluster: Cluster, actor: RoleHandle | None = None
) -> None:
    """Make `hf/`, and with LoRA `adapter/`, hold the actor of `checkpoint`, unless they do already."""
    for name in _EXPORTS:
        remove_abandoned(folder.path / name)
    if is_exported(folder, checkpoint):
        return
    cluster.gather(checkpoint, ["iter_*"])
    model = as_saved(inputs.models[Role.ACTOR].config, checkpoint)
    target = Target("hf")
    adapters = inputs.models[Role.ACTOR].adapters
    if adapters:
        check_models(inputs, cluster, checkpoint, [Role.ACTOR])
    for path in foreign_exports(folder, bool(adapters)):
        folder.move_out_of_the_way(path)
    if adapters:
        factors = open_checkpoint(checkpoint, adapters.model)
        base = inputs.models[Role.ACTOR].weights
        with whole_or_nothing(folder.path / "adapter", folder.record) as new:
            tensors = {name: factors.read(name) for name in adapters.model.tensor_shapes}
            write_peft(new, adapters, tensors, base.location)
            write_serving_files(new, inputs)
        target = replace(target, dtype=model.fields.get("dtype") or model.fields["torch_dtype"])
        source = merged(
            open_checkpoint(find_model(base.location), base.model, recipe_layout=base.layout),
            adapters,
            factors,
            getattr(torch, target.dtype or ""),
        )
        source.model = model
    else:
        source = open_checkpoint(checkpoint, model)

    def finish(new: Path) -> None:
        write_serving_files(new, inputs)  # a checkpoint of an earlier release lacks some
        check_served_tokenizer(new, inputs)
        (new / EXPORT_STEP_FILE).write_text(f"step_{read_state(checkpoint).step:07d}")
        (new / _ORIGIN_FILE).write_text(json.dumps(_origin(checkpoint)) + "\n")

    convert(source, checkpoint, folder.path / "hf", target, check=finish, record=folder.record)
