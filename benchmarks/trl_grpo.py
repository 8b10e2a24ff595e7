"""TRL's GRPOTrainer on the benchmark's workload. It writes metrics.jsonl with mindrl's names."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from mindrl.data.sums import BUILT_IN_SETS
from mindrl.reporting.metrics import Metrics, timed
from mindrl.rewards.math_answers import math

metrics: Metrics = {}


def reward(prompts: list[Any], completions: list[Any], answer: list[str], **unused: Any) -> list[float]:
    with timed(metrics, "reward"):
        rows = zip(prompts, completions, answer, strict=True)
        rewards = [math(completion[0]["content"], right, prompt[0]["content"]) for prompt, completion, right in rows]
    metrics["reward/mean"] = sum(rewards) / len(rewards)
    metrics["response/length"] = sum(map(len, unused["completion_ids"])) / len(rewards)
    return rewards


class TimedTrainer(GRPOTrainer):
    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        with timed(metrics, "rollout"):
            return super()._generate(*args, **kwargs)

    def _generate_and_score_completions(self, *args: Any, **kwargs: Any) -> Any:
        with timed(metrics, "before_update"):
            return super()._generate_and_score_completions(*args, **kwargs)


class Recorder(TrainerCallback):
    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        metrics.clear()
        self.start = time.perf_counter()

    def on_step_end(self, args: GRPOConfig, *rest: Any, **kwargs: Any) -> None:
        metrics["time/step"] = time.perf_counter() - self.start
        metrics["time/score"] = metrics["time/before_update"] - metrics["time/rollout"] - metrics["time/reward"]
        metrics["time/update"] = metrics["time/step"] - metrics["time/before_update"]
        with open(Path(args.output_dir) / "metrics.jsonl", "a") as file:
            file.write(json.dumps(metrics) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--device", required=True)
    args = parser.parse_args()
    rows = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in BUILT_IN_SETS["builtin:sums"]()]
    config = GRPOConfig(
        output_dir=args.folder,
        max_steps=args.steps,
        num_generations=8,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=32 // args.micro_batch,
        max_completion_length=16,
        beta=0.04,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,  # on by default, and slower
        use_cpu=args.device == "cpu",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    TimedTrainer(args.model, reward, config, Dataset.from_list(rows), callbacks=[Recorder()]).train()


if __name__ == "__main__":
    main()
