"""A GRPO step of mindrl beside TRL's: the same model, prompts, reward, precision and cores."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.measure import GIB, measure, print_table
from checkpoint_convert.model_files import find_model

PHASES = ("step", "rollout", "reward", "score", "update")


def _row(name: str, command: list[object], folder: Path) -> list:
    peak = measure(command).peak_bytes
    # The first step also allocates the optimizer's state.
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()][1:]
    means = [fmean(step[key] for step in steps) for key in (*(f"time/{phase}" for phase in PHASES), "response/length")]
    return [name, *means, peak / GIB]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    model = find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

    rows = []
    for gemm, micro_batch in (("auto", 32), ("default", 8)):
        with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
            train = [sys.executable, "-m", "mindrl", "train", "quickstart", f"model.path={model}", f"run.dir={ours}"]
            train += ["model.dtype=float32", "algorithm.kl_coef=0.04", "data.eval=null", "data.shuffle=false"]
            train += [f"run.steps={args.steps}", f"cluster.device={args.device}", f"cluster.cpu_gemm={gemm}"]
            train += ["actor.optimizer.schedule=constant"]
            rows.append(_row(f"mindrl, cpu_gemm={gemm}", list(train), Path(ours)))
            peer = [sys.executable, "-m", "benchmarks.trl_grpo", model, theirs, f"--steps={args.steps}"]
            peer += [f"--micro-batch={micro_batch}", f"--device={args.device}"]
            rows.append(_row(f"TRL, micro-batch {micro_batch}", peer, Path(theirs)))

    header = ["", "s a step", "sampling", "reward", "reference", "update", "response tokens", "peak RSS, GiB"]
    print_table(header, rows[0::2] + rows[1::2])
    fastest, leanest = min(row[1] for row in rows[1::2]), min(row[-1] for row in rows[1::2])
    for name, seconds, *_, memory in rows[0::2]:
        print(
            f"{name}: {fastest / seconds:.2f}x the speed of TRL's fastest, in {memory / leanest:.2f}x its least memory"
        )


if __name__ == "__main__":
    main()
