"""What every format gives: rows by their index, each parsed when it is asked for."""

import os
import re
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import IO, Any

import numpy as np

from mindrl.errors import InputError
from mindrl.text_files import MIB

Fields = dict[str, Any]
# A prompt of a million tokens is about 4 MiB, and a chat with tool calls is 6 levels deep.
ROW_MIB, MOST_LEVELS = 16, 64


def too_large(where: str, most_mib: int = ROW_MIB) -> InputError:
    return InputError(f"{where} is larger than the limit of {most_mib} MiB for a row")


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested more deeply than the limit of {MOST_LEVELS} levels")


def check_limits(value: Any, where: str, most_mib: int = ROW_MIB) -> None:
    level, size = [value], 0
    for _ in range(MOST_LEVELS + 1):
        size += sum(len(item) for item in level if isinstance(item, str | bytes))
        holders = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if size > most_mib * MIB:
            raise too_large(where, most_mib)
        if not holders:
            return
        level = [inner for holder in holders for inner in holder]
    raise too_deep(where)


@lru_cache(maxsize=1024)
def folded(name: str) -> str:
    """A column's name, without the differences that people do not mean."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


class Table(ABC):
    name: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fields(self, index: int) -> Fields: ...

    def origin(self, index: int) -> str:
        return f"{self.name}:{index + 1}"


class ListedTable(Table):
    def __init__(self, name: str, rows: list[Fields]) -> None:
        self.name, self.rows = name, rows

    def __len__(self) -> int:
        return len(self.rows)

    def fields(self, index: int) -> Fields:
        return self.rows[index]


class TextTable(Table):
    """Only the rows' places are kept: (line, start, stop) for each."""

    def __init__(self, name: str, file: IO[bytes], places: Any) -> None:
        self.name, self.file, self.places = name, file, np.asarray(places, np.int64).reshape(-1, 3)

    def __del__(self) -> None:
        self.file.close()

    def __len__(self) -> int:
        return len(self.places)

    def origin(self, index: int) -> str:
        return f"{self.name}:{self.places[index, 0]}"

    def content(self, index: int) -> bytes:
        _, start, stop = self.places[index].tolist()
        return os.pread(self.file.fileno(), stop - start, start)
