"""Parquet files, read a row group at a time."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from threading import Lock
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mindrl.data.formats.table import ROW_MIB, Fields, Table, changed, check_limits, too_large, version
from mindrl.errors import InputError
from mindrl.text_files import MIB


def _with_short_floats(group: Any) -> Any:
    """A float32's 0.1 stays 0.1, where widening it would give the key 0.10000000149."""
    for index, field in enumerate(group.schema):
        if pa.types.is_float32(field.type):
            group = group.set_column(index, field.name, group.column(index).cast(pa.string()).cast(pa.float64()))
    return group


class ParquetTable(Table):
    """A Parquet file. A row group is read when one of its rows is first needed, and then kept."""

    null_filled = True

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.groups: dict[int, Any] = {}
        self.lock = Lock()
        with self._reading():
            self.source = pa.OSFile(str(path))
            self.version = version(os.fstat(self.source.fileno()))
            metadata = pq.read_metadata(self.source)
            # As a dictionary, a text that many rows repeat is held once.
            texts = [column.path for column in metadata.schema if column.physical_type == "BYTE_ARRAY"]
            self.file = pq.ParquetFile(self.source, metadata=metadata, read_dictionary=texts)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self.starts = [0, *accumulate(group.num_rows for group in groups)]
        for start, group in zip(self.starts, groups, strict=False):
            if group.total_byte_size > max(group.num_rows, 1) * ROW_MIB * MIB:
                raise too_large(f"{self.origin(start)}, or a row after it,")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{self.name} is not a whole Parquet file: {' '.join(str(error).split())}") from None

    def _read_group(self, number: int) -> Any:
        try:
            return _with_short_floats(self.file.read_row_group(number))
        finally:  # a file that was written over may fail to parse, or give other rows
            if version(os.fstat(self.source.fileno())) != self.version:
                raise changed(self.name)

    def __len__(self) -> int:
        return self.starts[-1]

    def fields(self, index: int) -> Fields:
        number = bisect_right(self.starts, index) - 1
        with self.lock, self._reading():
            if number not in self.groups:
                self.groups[number] = self._read_group(number)
            row = self.groups[number].slice(index - self.starts[number], 1).to_pylist()[0]
        check_limits(row, self.origin(index))
        return row
