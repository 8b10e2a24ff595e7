"""What a checkpoint's tensors say of its scalar head. Neither Megatron's arguments nor a config.json do."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from checkpoint_convert.formats.hf import has_hf_weights, stored_tensors
from checkpoint_convert.formats.megatron_folder import iteration_folder
from checkpoint_convert.formats.mp_rank_files import rank_folders, read_rank_file
from checkpoint_convert.formats.run_index import has_index, read_index
from checkpoint_convert.weights import SCALAR_BIAS, SCALAR_BIAS_IN_MEGATRON, SCALAR_HEAD, SCALAR_HEAD_IN_MEGATRON


class StoredHead(NamedTuple):
    """Whether a checkpoint holds a scalar head, and whether it holds that head's bias."""

    scalar: bool
    bias: bool


def _names_near_the_head(folder: Path) -> set[str]:
    if iteration := iteration_folder(folder):
        if has_index(iteration):
            return set(read_index(iteration).tensors)
        # The last rank holds the end of the model; under DualPipeV, the first.
        folders = rank_folders(iteration)
        files = (read_rank_file(path, latent=False) for path in {*folders[:1], *folders[-1:]})
        return {name for file in files for name in file.chunks[-1]}
    return set(stored_tensors(folder, whole=False)) if has_hf_weights(folder) else set()


def stored_head(folder: Path, drop: Sequence[str] = ()) -> StoredHead:
    """The head in this machine's files of a model, in any format but torch_dist, ignoring tensors that match `drop`."""
    names = {name for name in _names_near_the_head(folder) if not any(fnmatchcase(name, one) for one in drop)}
    return StoredHead(
        scalar=bool(names & {SCALAR_HEAD, SCALAR_HEAD_IN_MEGATRON}),
        bias=bool(names & {SCALAR_BIAS, SCALAR_BIAS_IN_MEGATRON}),
    )
