"""Time and memory at ten times the batch, the response length and the dataset, beside the growth of the work."""

import json
import shutil
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import print_table
from benchmarks.random_model import write_llama
from benchmarks.workloads import Run, Workload, arguments

# Random weights hardly ever stop, so every response has its full length.
_SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
_SHAPE |= {"num_key_value_heads": 2, "vocab_size": 49152, "max_position_embeddings": 4096}


def _figures(run: Run) -> list[float]:
    step = run.mean("time/step")
    return [run.mean("perf/tflops") * step * 1e3, step, run.ends[0] - run.steps[0]["time/step"], run.peak_bytes / 2**30]


def main() -> None:
    workload = Workload("sums", arguments(__doc__).parse_args())
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        write_llama(model, torch.float32, **_SHAPE)
        for path in workload.model.glob("tokenizer*"):
            shutil.copy(path, model)
        for count in (10**5, 10**6):
            rows = ({"prompt": f"What is {number} + 7?", "answer": str(number + 7)} for number in range(count))
            with open(Path(folder, f"{count}.jsonl"), "w") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows)

        def measured(*more: str) -> list[float]:
            common = f"model.path={model}", f"data.train={folder}/100000.jsonl", "rollout.max_new_tokens=32"
            return _figures(
                workload.mindrl(lambda steps: len(steps) >= 2, *common, "reward.verifiers=[length]", *more, seed=0)
            )

        base = measured()
        table: list[list[object]] = [["4 x 8 samples, 32 tokens, 100,000 rows", *base]]
        for name, key in (
            ("40 x 8 samples", "rollout.prompts_per_step=40"),
            ("320 tokens", "rollout.max_new_tokens=320"),
            ("1,000,000 rows", f"data.train={folder}/1000000.jsonl"),
        ):
            table.append([name, *(f"{found / first:.2f}x" for found, first in zip(measured(key), base, strict=True))])
    print_table(["", "GFLOP a step", "s a step", "s to step 1", "peak GiB"], table)


if __name__ == "__main__":
    main()
