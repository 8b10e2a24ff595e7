"""What to do with stored tensors that the model has no place for."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.source import Source, name_some

_NOT_WEIGHTS = ("*._extra_state", "*.inv_freq", "*.local_tokens_per_expert")
# MTP layers that config.json does not declare, or under other names than MindSpeed's. RL does not train them.
_MTP_LAYERS = ("mtp.*", "mtp_layers.*")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def refuse_unexpected(source: Source, names: Iterable[str], drop: Sequence[str]) -> None:
    """Raise for stored tensors, `names`, that the model has no place for.

    Those of MTP layers, and those that match a pattern in `drop`, only get a note in `source`.
    """
    left_over = sorted({name for name in names if not _matches(name, _NOT_WEIGHTS)})
    if unexpected := [name for name in left_over if not _matches(name, (*_MTP_LAYERS, *drop))]:
        raise CheckpointError(
            f"{source.folder} holds tensors that its config.json has no place for: {name_some(unexpected)}; "
            "correct the config, or leave them out with `mindrl convert --drop PATTERN`"
        )
    if left_over:
        source.notes.append(f"left out {name_some(left_over)}")
