"""Writing a report into a folder that may hold an earlier one, and files of the user's."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

from checkpoint_convert.written import Record, digest, naming

log = logging.getLogger("mindrl")
_RECORD_FILE = "mindrl_report_files.jsonl"
# The plots of the releases that kept no record.
_UNRECORDED = re.compile(
    r"(reward|accuracy|kl|entropy|length|truncated|agreement|gradient|value_loss|time|baseline_\d+)\.png|report\.html"
)


def _record(folder: Path) -> Record:
    return Record(folder / _RECORD_FILE, lambda text: log.warning("%s", text))


def _unrecorded_files(folder: Path) -> list[Path]:
    """The files of a report from a release that kept no record, known by their names."""
    page = folder / "report.html"
    if _record(folder).exists() or not page.is_file() or b": mindrl report</title>" not in page.read_bytes():
        return []
    named = [path for path in folder.iterdir() if _UNRECORDED.fullmatch(path.name)]
    return [path for path in named if path.is_file() and not path.is_symlink()]


def report_files(folder: Path) -> list[Path]:
    """The files in `folder` that `mindrl report` wrote."""
    record = _record(folder)
    return [*record.files(folder), record.file] if record.exists() else _unrecorded_files(folder)


def write_report_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, by name. A user's file that has one of those names is moved to `previous/N`, with a warning."""
    record = _record(folder)
    folder.mkdir(parents=True, exist_ok=True)
    record.add({path: digest(path) for path in _unrecorded_files(folder)})
    for name, content in files.items():
        path = folder / name
        with naming(path):
            record.claim(path).write_bytes(content)
    record.forget([folder / name for name in files], but={folder / name: digest(folder / name) for name in files})
