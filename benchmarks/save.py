"""How long training stalls for a checkpoint, beside the time until that checkpoint is finished."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.measure import print_table
from mindrl.checkpoints.files import tensor_files
from mindrl.checkpoints.saving import Saver
from mindrl.checkpoints.state import STATE_FILE
from mindrl.config.loading import find_recipe, load_recipe
from mindrl.driver.roles import locate_weights, start_roles
from mindrl.driver.session import open_session

CASES: dict[str, dict[str, Any]] = {
    "one rank": {},
    "dp=2, distributed optimizer": {"cluster.devices": 2},
    "FSDP2 on 2 ranks": {"cluster.devices": 2, "actor.backend": "fsdp2"},
}


def _measure(settings: dict[str, Any], folder: Path, repeats: int, step_seconds: float) -> list[float]:
    common = {"data.eval": None, "model.dtype": "bfloat16", "run.save_interval": 1, "run.keep_checkpoints": repeats}
    recipe = load_recipe(find_recipe("quickstart"), {**common, **settings})
    with ExitStack() as stack:
        run = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mindrl-save-", dir=folder)))
        session = open_session(recipe, stack)
        state = session.state
        saver = Saver(run, session.inputs, start_roles(session, locate_weights(session)), session.cluster)
        saver.prepare(state)
        time.sleep(step_seconds)  # in place of the step before the first save
        stalls, totals = [], []
        for _ in range(repeats):
            state.step += 1
            start = time.perf_counter()
            checkpoint = saver.save(state, in_background=True)
            stalls.append(time.perf_counter() - start)
            saver.finish()
            totals.append(time.perf_counter() - start)
            assert (checkpoint / STATE_FILE).exists()
        size = sum(path.stat().st_size for path in tensor_files(checkpoint))
        shares = [stall / total for stall, total in zip(stalls, totals, strict=True)]
        return [size / 1e9, median(stalls), median(totals), median(shares), max(shares)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of a case's name")
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument(
        "--step-seconds", type=float, default=5.0, help="the time of a step, in which memory is reserved"
    )
    args = parser.parse_args()
    rows = [
        [name, *_measure(settings, args.folder.resolve(), args.repeats, args.step_seconds)]
        for name, settings in CASES.items()
        if args.only in name
    ]
    print_table(["SmolLM2-135M in bfloat16", "GB", "stall, s", "whole save, s", "stall / save", "the worst"], rows)


if __name__ == "__main__":
    main()
