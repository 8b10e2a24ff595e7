"""A dataset of the Hugging Face Hub, as files: `owner/name[:subset][:split]`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from checkpoint_convert.model_files import download
from mindrl.errors import InputError, nearest

SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(:[\w.-]+){0,2}")


def is_hub_name(name: str) -> bool:
    """Whether `name` is to be looked for on the Hub. One that looks like a mistyped local path is not."""
    match = _NAME.fullmatch(name)
    return bool(match and not name.lower().endswith(SUFFIXES) and not Path(match[1]).is_dir())


def _declared(repository: str) -> dict[str, Any]:
    """Each subset's entry in the dataset's card, by the subset's name."""
    from huggingface_hub import DatasetCard

    card = download(repository, ("README.md",), quiet=True, kind="dataset") / "README.md"
    subsets = DatasetCard.load(card, ignore_metadata_errors=True).data.get("configs") if card.exists() else None
    return {entry["config_name"]: entry for entry in subsets or ()}


def _patterns_by_split(entry: dict[str, Any]) -> dict[str, list[str]]:
    files = entry.get("data_files") or []
    splits: dict[str, list[str]] = {}
    for item in files if isinstance(files, list) else [files]:
        split, paths = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
        splits.setdefault(split, []).extend([paths] if isinstance(paths, str) else paths)
    return splits


def _fetch(repository: str, patterns: Sequence[str]) -> list[Path]:
    folder = download(repository, tuple(patterns), quiet=False, kind="dataset")
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    found = sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))
    # Some datasets hold the same rows in several formats.
    suffix = next((suffix for suffix in SUFFIXES if any(name.endswith(suffix) for name in found)), "")
    return [folder / name for name in found if name.endswith(suffix)]


def hub_files(name: str, for_training: bool) -> list[Path]:
    """Download the files of `owner/name[:subset][:split]`, and return their paths.

    If `name` has no split, training takes `train`, and evaluation takes `validation` or else `test`.
    """
    repository, *parts = name.split(":")
    subsets = _declared(repository)
    names_subset = len(parts) == 2 or (parts and parts[0] in subsets)
    subset = parts.pop(0) if names_subset else ""
    defaults = [key for key, entry in subsets.items() if key == "default" or entry.get("default") or len(subsets) == 1]
    if defaults and not subset:
        subset = defaults[0]
    if subsets and subset not in subsets:
        raise InputError(f"{name}: name a subset, as in {repository}:SUBSET:SPLIT; {nearest(subset or '', subsets)}")
    entry = subsets.get(subset or "", {})
    declared = _patterns_by_split(entry)
    default_splits = ["train"] if for_training else ["validation", "test"]
    wanted = parts or default_splits
    folder = f"{entry.get('data_dir') or subset or ''}/".lstrip("/").removeprefix("default/")
    for split in wanted:
        if declared and split not in declared:
            continue
        # Without a card that lists them, a split's files are named after it.
        by_name = [f"{folder}{start}{split}[-_./0-9]*" for start in ("", "*[-_./]")]
        files = _fetch(repository, declared.get(split) or by_name)
        if files:
            return files
    advice = nearest(wanted[0], declared) if declared else "download its files, and name those"
    raise InputError(f"{name} has no files for the split {' or '.join(wanted)}; {advice}")
