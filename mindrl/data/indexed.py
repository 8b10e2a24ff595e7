"""MindSpeed's tokenised data: one of Megatron's indexed data sets for each field."""

import glob
from pathlib import Path

import numpy as np

from mindrl.errors import InputError

_MASKED = -100


def _field_path(prefix: str, field: str) -> str:
    return f"{Path(prefix).expanduser()}_packed_{field}_document"


def is_indexed(prefix: str) -> bool:
    return Path(_field_path(prefix, "input_ids") + ".idx").is_file()


def _read_field(path: str) -> list[np.ndarray]:
    from patches import import_megatron

    import_megatron()
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    try:
        documents = IndexedDataset(path)
        return [np.array(documents[index], dtype=np.int32) for index in range(len(documents))]
    except Exception as error:  # Megatron asserts, and numpy raises
        raise InputError(f"{path}.bin and .idx are not a whole Megatron data set: {error}") from None


def read_indexed(prefix: str) -> list[dict[str, np.ndarray]]:
    """Each row's token ids, by field. `input_ids` is the prompt, and `labels` the answer."""
    before, after = _field_path(prefix, "\0").split("\0")
    paths = sorted(path.removesuffix(".idx") for path in glob.glob(f"{glob.escape(before)}*{after}.idx"))
    fields = {path[len(before) : -len(after)]: _read_field(path) for path in paths if "_attention_mask_" not in path}
    if len({len(documents) for documents in fields.values()}) > 1:
        counts = ", ".join(f"{name} has {len(documents)}" for name, documents in fields.items())
        raise InputError(f"the fields of {prefix} differ in their number of rows: {counts}")
    rows = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    for row in rows:
        # Data made for supervised training holds the response too, and masks the prompt in its labels.
        if len(labels := row.get("labels", np.zeros(0))) and labels[0] == _MASKED:
            prompt_length = int(np.argmax(labels != _MASKED)) or len(labels)
            row.update(input_ids=row["input_ids"][:prompt_length], labels=labels[labels != _MASKED])
    return rows
