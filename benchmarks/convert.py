"""Converting a checkpoint, beside copying its folder. Both are timed until the data is on the disk."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks.measure import Measurement, anonymous, measure, print_table
from benchmarks.random_model import write_llama

SHAPE = {"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 24, "num_key_value_heads": 8}
ROUTES = {
    "HF to tp=2 pp=2": ("hf", ["--tp=2", "--pp=2"]),
    "HF to torch_dist": ("hf", ["--format=torch_dist"]),
    "tp=2 pp=2 to HF": ("mcore", []),
    "tp=2 pp=2 to tp=4": ("mcore", ["--tp=4"]),
}


def _evict(folder: Path) -> None:
    """Both sides then read from the disk, as they would for a model larger than memory."""
    os.sync()
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to work; it needs 25 GB")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    convert, rows = [sys.executable, "-m", "checkpoint_convert"], []
    for layers in (40, 4):
        with tempfile.TemporaryDirectory(dir=args.folder) as name:
            folder, result = Path(name), Path(name) / "result"
            size = write_llama(folder / "hf", torch.bfloat16, num_hidden_layers=layers, vocab_size=32000, **SHAPE)
            measure([*convert, folder / "hf", folder / "mcore", "--tp=2", "--pp=2"])
            for route, (source, flags) in ROUTES.items():
                copy = ["sh", "-c", 'cp -r "$0" "$1" && sync', folder / source, result]
                copies, conversions = list[Measurement](), list[Measurement]()
                for _ in range(args.repeats):
                    for command, results in (
                        (copy, copies),
                        ([*convert, folder / source, result, *flags], conversions),
                    ):
                        _evict(folder / source)
                        results.append(measure(command, anonymous))
                        shutil.rmtree(result)
                ours, theirs = (median(one.seconds for one in results) for results in (conversions, copies))
                rows.append(
                    [size / 1e9, route, ours, theirs, ours / theirs, max(one.peak_bytes for one in conversions) / 1e9]
                )
    print_table(["GB", "route", "seconds", "cp and sync", "ratio", "peak anonymous memory, GB"], rows)


if __name__ == "__main__":
    main()
