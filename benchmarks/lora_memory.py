"""The peak memory of `lora-sums`, beside the same recipe with every weight trained."""

import argparse
import sys
import tempfile

from benchmarks.measure import GIB, anonymous, measure, print_table

MODES = {"LoRA": [], "full": ["actor.lora.rank=0", "actor.optimizer.lr=1e-5", "actor.optimizer.min_lr=1e-6"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as actor.backend=fsdp2")
    common, peaks = ["run.steps=2", "data.eval=null", *parser.parse_args().overrides], {}
    for mode, settings in MODES.items():
        with tempfile.TemporaryDirectory() as run:
            command = [sys.executable, "-m", "mindrl", "train", "lora-sums", *common, *settings, f"run.dir={run}"]
            peaks[mode] = measure(command, anonymous).peak_bytes / GIB
    print_table(
        ["", "peak anonymous memory, GiB", "ratio"], [[m, peak, peak / peaks["full"]] for m, peak in peaks.items()]
    )


if __name__ == "__main__":
    main()
