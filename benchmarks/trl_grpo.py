"""TRL's GRPOTrainer on the benchmark's workload. It writes metrics.jsonl with mindrl's names."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from mindrl.reporting.metrics import Metrics, timed
from mindrl.rewards.math_answers import math

metrics: Metrics = {}


def _recorded(rewards: list[float], completion_ids: list[list[int]]) -> list[float]:
    metrics["reward/mean"] = sum(rewards) / len(rewards)
    metrics["response/length"] = sum(map(len, completion_ids)) / len(rewards)
    return rewards


def math_reward(prompts: list[Any], completions: list[Any], answer: list[str], **more: Any) -> list[float]:
    with timed(metrics, "reward"):
        rows = zip(prompts, completions, answer, strict=True)
        rewards = [float(math(reply[0]["content"], right, prompt[-1]["content"])) for prompt, reply, right in rows]
    return _recorded(rewards, more["completion_ids"])


def free_reward(completion_ids: list[list[int]], **unused: Any) -> list[float]:
    """For random models: it varies within a group, and takes no time."""
    metrics["time/reward"] = 0.0
    return _recorded([float(ids[0] % 2) for ids in completion_ids], completion_ids)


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
        if not args.use_cpu:
            torch.accelerator.synchronize()
            metrics["perf/peak_memory_mb"] = torch.accelerator.max_memory_allocated() / 2**20
        metrics["time/step"] = time.perf_counter() - self.start
        metrics["time/score"] = metrics["time/before_update"] - metrics["time/rollout"] - metrics["time/reward"]
        metrics["time/update"] = metrics["time/step"] - metrics["time/before_update"]
        with open(Path(args.output_dir) / "metrics.jsonl", "a") as file:
            file.write(json.dumps(metrics) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("folder")
    parser.add_argument("settings", type=json.loads, help="further arguments of GRPOConfig, as JSON")
    parser.add_argument("--free-reward", action="store_true")
    args = parser.parse_args()
    reward = free_reward if args.free_reward else math_reward
    defaults = {"num_generations": 8, "bf16": False}
    defaults["gradient_accumulation_steps"] = 32 // args.settings["per_device_train_batch_size"]
    config = GRPOConfig(
        output_dir=args.folder,
        lr_scheduler_type="constant",
        model_init_kwargs={"dtype": "float32"},
        gradient_checkpointing=False,  # on by default, and slower
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **defaults | args.settings,
    )
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    TimedTrainer(args.model, reward, config, Dataset.from_list(rows), callbacks=[Recorder()]).train()


if __name__ == "__main__":
    main()
