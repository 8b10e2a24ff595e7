"""What the driver and the ranks say to each other about checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from checkpoint_convert.formats.run_index import DTYPE_BYTES, KINDS, RunIndex, kinds_of, rank_file, stored_dtype
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import Region, area
from mindrl.protocol.specs import Weights

if TYPE_CHECKING:
    from checkpoint_convert.adapters import AdapterSpec


class StatePart(NamedTuple):
    """One of a rank's tensors, or its slice of one under the distributed optimizer. One rank writes all of a part."""

    # The blocks of Hugging Face tensors that it is made of.
    blocks: tuple[tuple[str, Region], ...]
    # Its type in the model.
    dtype: str
    trained: bool
    # Whether another rank always writes these elements, as those of the last stage's copy of a tied embedding.
    is_copy: bool = False

    @property
    def stored_bytes(self) -> int:
        """Its size in a checkpoint, with its moments."""
        element_bytes = DTYPE_BYTES[stored_dtype(self.dtype, self.trained)] * len(kinds_of(self.trained))
        return element_bytes * sum(area(region) for _, region in self.blocks)


def files_with(parts: Sequence[StatePart], index: RunIndex, iteration: str) -> list[PurePosixPath]:
    """The files of a checkpoint that a rank with these parts opens as it loads them, as `rank_file` names them."""
    files = []
    for kind in KINDS:
        blocks = (block for part in parts if kind in kinds_of(part.trained) for block in part.blocks)
        files += [rank_file(iteration, kind, rank) for rank in sorted(index.writers_of(blocks, kind))]
    return files


class WriteStatus(NamedTuple):
    """How a rank's write of a checkpoint stands."""

    has_ended: bool
    error: OSError | None = None


@dataclass(frozen=True)
class SavedRole:
    """A trained role in the checkpoint that a run goes on from."""

    # Its `iter_N` folder.
    iteration: Path
    # With the config.json that was saved.
    model: ModelConfig
    applied_updates: int
    loss_scale: dict[str, float] | None
    # The worker's node may hold only the files that the worker needs.
    partial: bool


@dataclass(frozen=True)
class ExportSpec:
    """The weights that a run exports: those of a checkpoint, or with LoRA its adapters merged into their base."""

    checkpoint: Path
    # With the config.json that was saved.
    model: ModelConfig
    adapters: "AdapterSpec | None" = None
    base: Weights | None = None

    @property
    def dtype(self) -> str | None:
        """The type of the exported weights, or None if each keeps the checkpoint's."""
        if not self.adapters:
            return None
        return self.model.fields.get("dtype") or self.model.fields["torch_dtype"]
