"""The prompts that mindrl and its peers are measured on, and a measured run of either trainer."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.measure import measure
from checkpoint_convert.model_files import find_model
from mindrl.config.schema import Data
from mindrl.data.rows import read_rows

NEW_TOKENS = {"sums": 16, "gsm8k": 64, "gsm8k-2-shot": 32}
_LR = 1e-5
Steps = list[dict[str, float]]


@dataclass
class Run:
    steps: Steps
    # Seconds from the launch to the end of each step.
    ends: list[float]
    peak_bytes: float
    rollouts: list[list[dict[str, Any]]]

    def mean(self, key: str) -> float:
        """Without the first step, which allocates, if there are more."""
        return fmean(step[key] for step in self.steps[1:] or self.steps)


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--gsm8k", default="openai/gsm8k:main:train", help="GSM8K's training set, as data.train takes it"
    )
    return parser


def _chats(name: str, gsm8k: str) -> list[dict[str, Any]]:
    rows = read_rows("builtin:sums" if name == "sums" else gsm8k, Data())
    shots = [
        {"role": role, "content": text}
        for row in ([rows[-2], rows[-1]] if name.endswith("2-shot") else [])
        for role, text in (("user", row.prompt), ("assistant", row.fields["answer"]))
    ]
    first = (rows[index] for index in range(916))
    return [{"prompt": [*shots, {"role": "user", "content": row.prompt}], "answer": row.answer} for row in first]


class Workload:
    """SmolLM2-135M-Instruct in float32, on 4 prompts x 8 samples a step."""

    def __init__(self, name: str, args: argparse.Namespace, kl_coef: float = 0.04) -> None:
        self.name, self.device, self.kl_coef, self.new_tokens = name, args.device, kl_coef, NEW_TOKENS[name]
        self.model, self.folder = find_model("HuggingFaceTB/SmolLM2-135M-Instruct"), tempfile.TemporaryDirectory()
        self.data = Path(self.folder.name) / "prompts.jsonl"
        self.data.write_text("".join(json.dumps(row) + "\n" for row in _chats(name, args.gsm8k)))
        os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

    def _run(self, command: Callable[[str], list[object]], is_enough: Callable[[Steps], bool]) -> Run:
        run = Run([], [], 0, [])
        with tempfile.TemporaryDirectory() as folder:

            def look(seconds: float) -> bool:
                path = Path(folder) / "metrics.jsonl"
                lines = path.read_text().split("\n")[len(run.steps) : -1] if path.exists() else []
                run.steps += map(json.loads, lines)
                run.ends += [seconds] * len(lines)
                return bool(run.steps) and is_enough(run.steps)

            run.peak_bytes = measure(["env", "HF_HUB_OFFLINE=1", *command(folder)], is_enough=look).peak_bytes
            files = sorted(Path(folder).glob("rollouts/*"))[: len(run.steps)]
            run.rollouts = [list(map(json.loads, file.read_text().splitlines())) for file in files]
        if self.device != "cpu":
            run.peak_bytes = run.steps[-1]["perf/peak_memory_mb"] * 2**20
        return run

    def mindrl(self, is_enough: Callable[[Steps], bool], *more: str, seed: int | None = None) -> Run:
        """With a seed, the prompts are shuffled."""
        keys = [f"model.path={self.model}", "model.dtype=float32", f"data.train={self.data}", "data.eval=null"]
        keys += [
            f"data.shuffle={seed is not None}",
            f"run.seed={seed or 0}",
            "run.steps=1000",
            "run.save_rollouts=true",
        ]
        keys += [f"algorithm.kl_coef={self.kl_coef}", f"rollout.max_new_tokens={self.new_tokens}"]
        keys += [f"actor.optimizer.lr={_LR}", "actor.optimizer.schedule=constant", f"cluster.device={self.device}"]
        train = [sys.executable, "-m", "mindrl", "train", "quickstart", *keys, *more]
        return self._run(lambda folder: [*train, f"run.dir={folder}"], is_enough)

    def trl(self, is_enough: Callable[[Steps], bool], micro_batch: int, seed: int | None = None, **more: Any) -> Run:
        settings = {
            "max_steps": 1000,
            "per_device_train_batch_size": micro_batch,
            "max_completion_length": self.new_tokens,
            "beta": self.kl_coef,
            "learning_rate": _LR,
            "shuffle_dataset": seed is not None,
            "seed": seed or 0,
            "use_cpu": self.device == "cpu",
            **more,
        }
        peer = [sys.executable, "-m", "benchmarks.trl_grpo", self.model, self.data]
        return self._run(lambda folder: [*peer, folder, json.dumps(settings)], is_enough)
