"""The final policy as Hugging Face files: `hf/`, and with LoRA also `adapter/`."""

from dataclasses import replace
from pathlib import Path

import torch

from checkpoint_convert.adapters import merged, write_peft
from checkpoint_convert.conversion import convert
from checkpoint_convert.destination import whole_or_nothing
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_files import find_model
from checkpoint_convert.target import Target
from mindrl.cluster.interface import Cluster
from mindrl.config.models import as_saved
from mindrl.stages.inputs import Inputs

_EXPORTED_STEP = "mindrl_step.txt"


def export_policy(checkpoint: Path, run: Path, inputs: Inputs, cluster: Cluster) -> None:
    marker = run / "hf" / _EXPORTED_STEP
    if marker.exists() and marker.read_text() == checkpoint.name:
        return
    cluster.gather(checkpoint, ["iter_*"])
    model, target = as_saved(inputs.models["actor"], checkpoint), Target("hf")
    if adapters := inputs.adapters["actor"]:
        factors, base = open_checkpoint(checkpoint, adapters.model), inputs.weights["actor"]
        with whole_or_nothing(run / "adapter") as folder:
            write_peft(
                folder, adapters, {name: factors.read(name) for name in adapters.model.tensor_shapes}, base.location
            )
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

    def mark(folder: Path) -> None:
        (folder / _EXPORTED_STEP).write_text(checkpoint.name)

    convert(source, checkpoint, run / "hf", target, overwrite=True, check=mark)
