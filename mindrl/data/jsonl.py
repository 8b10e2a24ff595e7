import codecs
import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

from mindrl.errors import InputError


def read_jsonl(path: Path, offset: int = 0, line: int = 1) -> Generator[tuple[int, int, dict[str, Any]], None, None]:
    """(line number, byte offset, object) for each line that is not blank, starting at `offset`."""
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            for number, raw in enumerate(file, line):
                if offset == 0 and raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    raise InputError(f"{path} is UTF-16; save it as UTF-8")
                if content := raw.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, offset, _parse(content, f"{path}:{number}")
                offset += len(raw)
    except FileNotFoundError:
        raise InputError(f"the file {path} does not exist") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _parse(content: bytes, where: str) -> dict[str, Any]:
    try:
        row = json.loads(content.decode("utf-8"))
        if b"\\ud" in content.lower():
            json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where} has half of a \\uD800-\\uDFFF pair, which is not a character; remove it") from None
    except UnicodeDecodeError:
        raise InputError(f"{where} is not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        detail = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{where} is not valid JSON ({detail}); write one JSON object on each line") from None
    if not isinstance(row, dict):
        raise InputError(f"{where} holds a JSON {type(row).__name__}; write one JSON object on each line")
    return row
