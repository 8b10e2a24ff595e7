"""GRPO steps on one accelerator, against the roofline, and beside vLLM and TRL where they are installed.

The models are random, with the shapes of Qwen3-1.7B and of three layers of Qwen3-30B-A3B, so nothing is downloaded.
"""

import argparse
import json
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks import vllm_sampling
from benchmarks.accelerator_report import Results, Rows, print_report
from benchmarks.measure import measure
from benchmarks.synthetic import KL_COEF, SIZES, write_model_and_tokenizer, write_prompts
from patches import get_device

# Beside TRL's states and vLLM, 80 GB have room for the activations of about so many tokens.
_TRL_TOKENS = 5000
# No run gets through its first step in less.
_LEAST_SECONDS = 20


class Benchmark:
    """Each run is a process of its own, which ends at the deadline with the steps that it has made."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder, self.size = args, folder, SIZES[args.size]
        self.device = get_device(args.device)
        self.dtype, self.on_cpu = self.device.default_dtype, self.device.traits.is_host
        self.deadline = time.monotonic() + 60 * args.minutes
        # On a CPU, vLLM repacks its weights, and TRL's way of loading new ones then fails.
        self.results = Results({}, {}, {}, [], trl_has_vllm=bool(find_spec("vllm")) and not self.on_cpu)
        self.has_failed = False

    def _model(self, name: str) -> Path:
        if not (self.folder / name).exists():
            write_model_and_tokenizer(self.folder / name, self.size.models[name], self.dtype)
        return self.folder / name

    def _prompts(self, model: str, workload: str) -> list[list[int]]:
        return self.size.workloads[workload].prompt_ids(self.size.models[model]["vocab_size"], self.args.steps + 1)

    def _data(self, model: str, workload: str) -> Path:
        write_prompts(self.folder / "prompts.jsonl", self._prompts(model, workload))
        return self.folder / "prompts.jsonl"

    def _run(self, label: str, module: str, *arguments: object) -> Rows:
        """The lines that it wrote to metrics.jsonl."""
        path = self.folder / "metrics.jsonl"
        path.write_text("")
        if self.deadline - time.monotonic() < _LEAST_SECONDS:
            self.results.troubles.append(f"{label} did not run: raise --minutes")
            return []
        print(f"running {label}", file=sys.stderr, flush=True)
        variables = [f"{name}={value}" for name, value in {**vllm_sampling.ENVIRONMENT, "HF_HUB_OFFLINE": 1}.items()]
        command = ["env", *variables, sys.executable, "-m", f"benchmarks.{module}", *arguments]
        try:
            measure(command, is_enough=lambda seconds: time.monotonic() > self.deadline)
            if time.monotonic() > self.deadline:
                self.results.troubles.append(f"{label} was cut short: raise --minutes")
        except SystemExit as error:
            self.has_failed = True
            self.results.troubles.append(f"{label}: {error}")
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]

    def mindrl(self, model: str, name: str) -> None:
        workload = self.size.workloads[name]
        overrides = {
            "model": {"path": str(self._model(model)), "dtype": self.dtype},
            "data": {"train": str(self._data(model, name)), "eval": None, "shuffle": False, "use_chat_template": False},
            "rollout.prompts_per_step": workload.prompts,
            "rollout.samples_per_prompt": workload.samples,
            "rollout.max_new_tokens": workload.max_new_tokens,
            "rollout.stop_token_ids": workload.stop_ids(self.size.models[model]["vocab_size"]),
            "reward": {"verifiers": ["length"], "vary_flat_groups": True, "workers": 1 if self.on_cpu else 4},
            "algorithm.kl_coef": KL_COEF,
            "actor.optimizer": {"lr": 1e-6, "min_lr": 0.0, "schedule": "constant"},
            "cluster": {"device": self.device.name, "devices": 1},
            "run.steps": self.args.steps + 1,
        }
        # A long tail's trace has over a million kernels.
        settings = json.dumps({"overrides": overrides, "profiles": not workload.mean_tokens})
        rows = self._run(f"mindrl on {model}, {name}", "measured_steps", self.folder / "metrics.jsonl", settings)
        self.results.mindrl[model, name] = rows

    def vllm(self, model: str, names: list[str]) -> None:
        steps = []
        for name in names:
            workload, prompts = self.size.workloads[name], self._prompts(model, name)
            settings: dict[str, Any] = {"n": workload.samples, "max_tokens": workload.max_new_tokens}
            settings["stop_token_ids"] = workload.stop_ids(self.size.models[model]["vocab_size"])
            for first in range(0, self.args.steps * workload.prompts, workload.prompts):
                steps.append(
                    {"workload": name, "prompts": prompts[first : first + workload.prompts], "settings": settings}
                )
        options = {"model": str(self._model(model)), "dtype": self.dtype, "max_num_seqs": 256}
        options["max_model_len"] = max(
            2 * one.prompt_tokens + one.max_new_tokens for one in self.size.workloads.values()
        )
        if self.on_cpu:
            options |= {"enforce_eager": True, "kv_cache_memory_bytes": 2**28}
        job = self.folder / "vllm.json"
        job.write_text(json.dumps({"engine_options": options, "steps": steps}))
        rows = self._run(f"vLLM on {model}", "vllm_sampling", self.folder / "metrics.jsonl", job)
        for name in names:
            self.results.vllm[model, name] = [row for row in rows if row["workload"] == name]

    def trl(self, model: str, name: str) -> None:
        workload = self.size.workloads[name]
        tokens, samples = workload.prompt_tokens + workload.max_new_tokens, workload.prompts * workload.samples
        micro_batch = min(1 << max(_TRL_TOKENS // tokens, 1).bit_length() - 1, samples)
        settings = {
            "max_steps": self.args.steps,
            "num_generations": workload.samples,
            "per_device_train_batch_size": micro_batch,
            "gradient_accumulation_steps": samples // micro_batch,
            "max_completion_length": workload.max_new_tokens,
            "beta": KL_COEF,
            "shuffle_dataset": False,
            "use_cpu": self.on_cpu,
            "bf16": not self.on_cpu,
        }
        if self.results.trl_has_vllm:
            settings |= {
                "use_vllm": True,
                "vllm_mode": "colocate",
                "vllm_max_model_length": tokens + workload.prompt_tokens,
            }
            settings["vllm_gpu_memory_utilization"] = 0.2
        arguments = self._model(model), self._data(model, name), self.folder, json.dumps(settings), "--free-reward"
        self.results.trl[model, name] = self._run(f"TRL on {model}, {name}", "trl_grpo", *arguments)

    def run(self) -> None:
        """What matters most comes first, since time may run out."""
        models, names = self.args.models, self.args.workloads
        has_vllm, has_trl = (peer in self.args.peers and find_spec(peer) for peer in ("vllm", "trl"))
        self.results.troubles.extend(f"{peer} is not installed" for peer in self.args.peers if not find_spec(peer))
        # TRL ends a response at one stop id alone.
        for_trl = [name for name in names if has_trl and not self.size.workloads[name].mean_tokens]
        for name in names:
            self.mindrl(models[0], name)
        for model in models[1:]:
            self.mindrl(model, names[0])
        if has_vllm:
            self.vllm(models[0], names)
        for name in for_trl:
            self.trl(models[0], name)
        for model in models[1:]:
            for name in names[1:]:
                self.mindrl(model, name)
            if has_vllm:
                self.vllm(model, names)


def main() -> None:
    full = SIZES["full"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--size", choices=list(SIZES), default="full", help="tiny is for trying it, also on a CPU")
    parser.add_argument("--models", nargs="+", choices=list(full.models), default=list(full.models))
    parser.add_argument("--workloads", nargs="+", choices=list(full.workloads), default=list(full.workloads))
    parser.add_argument("--peers", nargs="*", choices=["vllm", "trl"], default=["vllm", "trl"])
    parser.add_argument("--steps", type=int, default=2, help="the first compiles and captures, and is not counted")
    parser.add_argument("--minutes", type=float, default=7.5, help="what does not fit is left out, and named")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args, Path(folder))
        if benchmark.on_cpu and args.size == "full":
            parser.error("the full size needs an accelerator; on a CPU, pass --size tiny")
        benchmark.run()
    print_report(benchmark.results, benchmark.size)
    if benchmark.has_failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
