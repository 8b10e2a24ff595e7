"""Where the rows are in a JSON array, or in a file of objects that span lines. The file is never held whole."""

import re
import zlib
from array import array
from collections.abc import Iterator
from typing import IO

import ijson

from mindrl.data.formats.table import MOST_LEVELS, ROW_MIB, too_deep, too_large
from mindrl.errors import InputError
from mindrl.text_files import MIB

# ijson reports no positions, so it is fed pieces that end where a row may start or end.
_PIECE = re.compile(rb"[^{}\[\n]{0,65536}[{}\[\n]|[^{}\[\n]{1,65536}")
# ijson only finds the rows, and Python's json reads them. These are hidden from it, since it would refuse the file:
# NaN, Infinity, half of a surrogate pair, a comma after the last row, and the mark of a second file joined on.
_STAND_INS = {b"NaN": b"0  ", b"Infinity": b"0       ", b"\\ud": b"\\u0", b"\\uD": b"\\u0", b"\xef\xbb\xbf": b"   "}
_LAST_COMMA = re.compile(rb",(?=\s*\])")
_TYPE_NAMES = {"string": "str", "start_array": "list"}


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """The file in blocks that end with a brace, so that none ends inside what `_for_ijson` replaces."""
    rest = b""
    while chunk := file.read(MIB):
        block, brace, rest = (rest + chunk).rpartition(b"}")
        yield block + brace
        if len(rest) > ROW_MIB * MIB:  # no row is so long; the caller will say where it starts
            yield rest
            rest = b""
    yield rest


def _for_ijson(block: bytes) -> bytes:
    for word, stand_in in _STAND_INS.items():
        block = block.replace(word, stand_in)
    return _LAST_COMMA.sub(b" ", block)


def _pieces(file: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """Each piece as it is in the file, and as ijson gets it."""
    for block in _blocks(file):
        for match in _PIECE.finditer(_for_ijson(block)):
            yield block[match.start() : match.end()], match[0]


def find_rows(name: str, file: IO[bytes]) -> array:
    """The places of a UTF-8 file's rows, as `TextTable` takes them."""
    events = ijson.sendable_list()
    # The pure Python back end reports a brace only after it has seen the next piece.
    parser = ijson.get_backend("yajl2_c").basic_parse_coro(events, multiple_values=True)
    places = array("q")
    line, offset = 1, 0
    in_array = False
    # Of the row that is open. `depth` is 0 between rows.
    depth, first_line, start, checksum = 0, 1, 0, 0
    try:
        for piece, fed in _pieces(file):
            parser.send(fed)
            offset += len(piece)
            checksum = zlib.crc32(piece, checksum)
            for event, _ in events:
                if depth:
                    if event.startswith("start_"):
                        depth += 1
                    elif event.startswith("end_"):
                        depth -= 1
                    if not depth:
                        places.extend((first_line, start, offset, checksum))
                        start = offset
                elif event == "start_map":
                    depth = 1
                    first_line = line
                    start = offset - 1  # the piece ends with the row's opening brace
                    checksum = zlib.crc32(b"{")
                elif event == ("end_array" if in_array else "start_array"):
                    in_array = not in_array
                else:
                    kind = _TYPE_NAMES.get(event, event)
                    raise InputError(f"{name}:{line} holds a JSON {kind}; write one JSON object for each row")
            events.clear()
            if depth > MOST_LEVELS + 1:
                raise too_deep(f"{name}:{first_line}")
            if offset - start > ROW_MIB * MIB:
                raise too_large(f"{name}:{first_line if depth else line}")
            if piece.endswith(b"\n"):
                line += 1
        parser.close()
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        reason = str(error).partition("\n")[0].rpartition("error: ")[2].rstrip(".")
        raise InputError(f"{name}:{line} is not valid JSON ({reason})") from None
    return places
