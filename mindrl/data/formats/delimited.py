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
    r"((grand|sub|sum|overall|column|running)[ -]?)?"
    r"(totals?|totale|totaal|totalt|sum|suma|summa|summe|razem|gesamt|gesamtergebnis|average|avg|mean|count)"
    r"( (général|general|rows|questions|count|sum|scores?|points|marks|correct))?"
    r"|[合总總小共][计計]|汇总|平均值?|итого|всего|합계",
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
    # Without a colon or a count after it, as in `Total: 20 rows` and `Total (20)`.
    label = re.sub(r"\s*([:\uff1a(]\s*(\d+ ?\w*\)?)?)?$", "", cell[:40], count=1)
    return bool(_SUMMARY_LABEL.fullmatch(label))


def _summary_label(cells: list[str]) -> str | None:
    """The label of a row that sums up the others, such as `Total,1234` or `Total: 20 rows,`."""
    first, *others = (cell.strip() for cell in cells if cell.strip())
    if not _is_summary_label(first):
        return None
    has_words_beside = any(re.search(r"[^\W\d_]{2}", cell) and not cell.startswith("=") for cell in others)
    return None if has_words_beside else first


def _not_a_prompt(origin: str, label: str) -> str:
    return f"{origin} looks like a spreadsheet's {label!r} row, not a prompt; remove it"


def _find_header(name: str, file: IO[bytes], prompt_keys: Collection[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and column names.

    The header is the first line that names the prompt's column and another, or else the first that names it alone.
    """
    wanted = set(map(folded, prompt_keys))
    separators = list(_SEPARATORS)
    if name.endswith(".tsv"):
        separators.sort(key=lambda one: one != "\t")  # tabs first
    alone = None
    fullest: list[str] = []
    for number, line in enumerate(islice(_lines(file), _FIRST_LINES), 1):
        if len(line) > ROW_MIB * MIB:
            raise too_large(f"{name}:{number}")
        for separator in separators:
            cells = _cells(line.decode(), separator)
            named = [cell for cell in cells if cell]
            if len(named) > len(fullest):
                fullest = named
            if wanted & set(map(folded, cells)):
                if len(named) > 1:
                    return number, separator, cells
                alone = alone or (number, separator, cells)
    if not alone:
        raise InputError(
            f"{name} has no column named {' or '.join(prompt_keys)} (its fullest line has {repr(fullest)[:200]}); "
            "add a header, or set data.prompt_key"
        )
    return alone


class DelimitedTable(TextTable):
    """A CSV or TSV file, opened as UTF-8. Its header is found by the names in `prompt_keys`."""

    def __init__(self, name: str, file: IO[bytes], prompt_keys: Collection[str]) -> None:
        self.name = name
        self.file = file
        self.quoting = csv.QUOTE_MINIMAL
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
        """The places of the rows below the header, as `TextTable` takes them."""
        self.file.seek(0)
        width = len(self.header)
        places = array("q")
        summaries: list[tuple[int, str]] = []
        # How far the reader has come.
        line = header_line
        offset = sum(map(len, islice(_lines(self.file), header_line)))
        # Of the row that is being read: its first line, its offset, and its CRC-32 so far.
        first, start, checksum = line + 1, offset, 0

        def counted() -> Iterator[str]:
            nonlocal line, offset, checksum
            for content in _lines(self.file):
                line += 1
                offset += len(content)
                checksum = zlib.crc32(content, checksum)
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
            last_rows_line = places[-4]
            if number == last_rows_line:
                raise InputError(f"{problem}, or move it up if it is one")
            log.warning("%s, or it is used as one", problem)
        return places

    def fields(self, index: int) -> Fields:
        lines = io.StringIO(self.content(index).decode(), newline=None)
        cells = next(_reader(lines, self.separator, self.quoting))
        cells += [""] * (len(self.header) - len(cells))
        return {name: cell.strip() or None for name, cell in zip(self.header, cells, strict=False) if name}
