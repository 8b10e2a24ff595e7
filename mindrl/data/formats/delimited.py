"""CSV and TSV, as spreadsheets save them. Every value is text, so `007` stays `007`."""

import csv
import io
import logging
import re
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import IO

from mindrl.data.formats.table import ROW_MIB, Fields, TextTable, folded, lookup, too_large
from mindrl.errors import InputError
from mindrl.text_files import MIB

log = logging.getLogger("mindrl")

_SEPARATORS = ",\t;|"
# A header is looked for among so many first lines.
_FIRST_LINES = 50
_SUMMARY_LABEL = re.compile(
    r"((grand|sub|sum|overall)[ -]?)?"
    r"(totals?|totale|totaal|totalt|sum|suma|summa|summe|razem|gesamt|gesamtergebnis|average|avg|mean|count)"
    r"( (général|general|rows|questions|count|sum))?|[合总總小共][计計]|汇总|平均值?|итого|всего|합계",
    re.IGNORECASE,
)


def _reader(lines: Iterable[str], separator: str, quoting: int = csv.QUOTE_MINIMAL) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_MIB * MIB))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting, strict=True)  # type: ignore[arg-type]


def _lines(file: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(file.readline, ROW_MIB * MIB + 1), b"")


def _cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(_reader([line], separator), [])]
    except csv.Error:
        return []


def _is_summary_label(cell: str) -> bool:
    return bool(_SUMMARY_LABEL.fullmatch(re.sub(r"\s*([:\uff1a(]\s*(\d+ ?\w*\)?)?)?$", "", cell[:40], count=1)))


def _summary_label(cells: list[str]) -> str | None:
    """The label of a row that sums up the others, such as `Total,1234` or `Total: 20 rows,`."""
    first, *others = (cell.strip() for cell in cells if cell.strip())
    if not _is_summary_label(first):
        return None
    return None if any(re.search(r"[^\W\d_]{2}", cell) and not cell.startswith("=") for cell in others) else first


def _not_a_prompt(origin: str, label: str) -> str:
    return f"{origin} looks like a spreadsheet's {label!r} row, not a prompt; remove it"


def _find_header(name: str, file: IO[bytes], prompt_keys: Collection[str]) -> tuple[int, str, list[str]]:
    """(line, separator, names) of the first line that names the prompt's column, and if any does, other columns."""
    wanted, separators = (
        set(map(folded, prompt_keys)),
        sorted(_SEPARATORS, key=lambda one: one != "\t" or name[-4:] != ".tsv"),
    )
    alone, seen = None, list[str]()
    for number, line in enumerate(islice(_lines(file), _FIRST_LINES), 1):
        if len(line) > ROW_MIB * MIB:
            raise too_large(f"{name}:{number}")
        for separator in separators:
            cells = _cells(line.decode(), separator)
            named = [cell for cell in cells if cell]
            seen = named if len(named) > len(seen) else seen
            if wanted & set(map(folded, cells)):
                if len(named) > 1:
                    return number, separator, cells
                alone = alone or (number, separator, cells)
    if not alone:
        raise InputError(
            f"{name} has no column named {' or '.join(prompt_keys)} (its fullest line has {repr(seen)[:200]}); "
            "add a header, or set data.prompt_key"
        )
    return alone


class DelimitedTable(TextTable):
    def __init__(self, name: str, file: IO[bytes], prompt_keys: Collection[str]) -> None:
        self.name, self.file, self.quoting = name, file, csv.QUOTE_MINIMAL
        header_line, self.separator, self.header = _find_header(name, file, prompt_keys)
        names = [folded(cell) for cell in self.header if cell]
        if repeated := next((one for one in names if names.count(one) > 1), None):
            raise InputError(f"{name}:{header_line} has two columns named {repeated}; rename one")
        try:
            places = self._find_rows(header_line)
        except InputError as error:
            # A TSV file may use no quoting at all, and then a quote is part of its text.
            if self.separator != "\t" or "quote" not in str(error):
                raise
            self.quoting = csv.QUOTE_NONE
            places = self._find_rows(header_line)
        super().__init__(name, file, places)
        # With words beside it, as in `Total,12 apples`, it may be a prompt, so it is only named.
        last = self.fields(len(self) - 1) if len(self) else {}
        prompt = next(filter(None, (lookup(last, key, name) for key in prompt_keys)), "")
        if _is_summary_label(prompt):
            log.warning("%s, or it is used as one", _not_a_prompt(self.origin(len(self) - 1), prompt))

    def _find_rows(self, header_line: int) -> array:
        self.file.seek(0)
        line, offset = header_line, sum(map(len, islice(_lines(self.file), header_line)))
        first, start, places, width = line + 1, offset, array("q"), len(self.header)
        checksum, summaries = 0, list[tuple[int, str]]()

        def counted() -> Iterator[str]:
            nonlocal line, offset, checksum
            for content in _lines(self.file):
                line, offset, checksum = line + 1, offset + len(content), zlib.crc32(content, checksum)
                if offset - start > ROW_MIB * MIB:
                    raise too_large(f"{self.name}:{first}")
                yield content.decode()

        try:
            for cells in _reader(counted(), self.separator, self.quoting):
                if len(cells) > width and "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self.name}:{first} has {len(cells)} values, and the header {width}; "
                        f'put " around a value that holds {self.separator!r}'
                    )
                if len(cells) == 1 and width > 1 and cells[0].strip():
                    raise InputError(
                        f"{self.name}:{first} has 1 value, and the header {width}; remove it if it is a note"
                    )
                # Files that were joined end to end repeat their header.
                if "".join(cells).strip() and cells != self.header:
                    places.extend((first, start, offset, checksum))
                    if label := _summary_label(cells):
                        summaries.append((first, label))
                first, start, checksum = line + 1, offset, 0
        except csv.Error as error:
            raise InputError(
                f'{self.name}:{first} has a stray quote ({error}); write one inside a value as ""'
            ) from None
        if summaries:
            number, label = summaries[-1]
            problem = _not_a_prompt(f"{self.name}:{number}", label)
            if number == places[-4]:
                raise InputError(f"{problem}, or move it up if it is one")
            log.warning("%s, or it is used as one", problem)
        return places

    def fields(self, index: int) -> Fields:
        cells = next(_reader(io.StringIO(self.content(index).decode(), newline=None), self.separator, self.quoting))
        cells += [""] * (len(self.header) - len(cells))
        return {name: cell.strip() or None for name, cell in zip(self.header, cells, strict=False) if name}
