"""Async RL beside synchronous steps, with a slow, long-tailed environment."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure, print_table

COMMON = [
    "data.eval=null",
    "rollout.prompts_per_step=2",
    "rollout.samples_per_prompt=4",
    # A response that is cut off never reaches the environment, so each ends at its first full stop or digit.
    f"rollout.stop_token_ids={list(range(30, 42))}",
    "rollout.max_new_tokens=24",
    f"rollout.environment.name={Path(__file__).with_name('slow_environment.py')}:SlowJudge",
]
POOL = ["cluster.devices=2", "rollout.devices=1"]
MODES = {
    "synchronous, one process with both cores": [],
    "synchronous, a core each": POOL,
    "max_staleness=2, a core each": [*POOL, "rollout.max_staleness=2"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps, seconds = parser.parse_args().steps, {}
    for mode, settings in MODES.items():
        with tempfile.TemporaryDirectory() as run:
            own = [*COMMON, *settings, f"run.steps={steps}", f"run.dir={run}"]
            measure([sys.executable, "-m", "mindrl", "train", "quickstart", *own])
            rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
            seconds[mode] = sum(row["time/step"] for row in rows) / steps
    best = min(value for mode, value in seconds.items() if mode.startswith("synchronous"))
    print_table(["mode", "s a step", "speed"], [[mode, value, best / value] for mode, value in seconds.items()])


if __name__ == "__main__":
    main()
