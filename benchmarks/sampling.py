"""Native sampling beside vLLM's, on the same prompts and cores. It needs vLLM in this environment."""

import json
import sys
from statistics import fmean

from benchmarks import vllm_sampling
from benchmarks.measure import measure, print_table
from benchmarks.workloads import NEW_TOKENS, Run, Steps, Workload, arguments


def _vllm(workload: Workload, run: Run) -> Steps:
    options = {"model": str(workload.model), "dtype": "float32", "enforce_eager": True, "max_model_len": 1024}
    options["kv_cache_memory_bytes"] = 2**30
    common = {"workload": workload.name, "settings": {"n": 8, "max_tokens": workload.new_tokens}}
    steps = [{**common, "prompts": [row["prompt_ids"] for row in step[::8]]} for step in run.rollouts]
    job, results = workload.data.with_name("vllm.json"), workload.data.with_name("vllm.jsonl")
    job.write_text(json.dumps({"engine_options": options, "steps": steps}))
    variables = [f"{name}={value}" for name, value in vllm_sampling.ENVIRONMENT.items()]
    measure(["env", "HF_HUB_OFFLINE=1", *variables, sys.executable, "-m", vllm_sampling.__name__, results, job])
    return [json.loads(line) for line in results.read_text().splitlines()]


def _tokens_per_second(steps: Steps) -> float:
    return fmean(32 * step["response/length"] / step["time/rollout"] for step in steps[1:])


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=list(NEW_TOKENS), default=list(NEW_TOKENS))
    args = parser.parse_args()
    rows = []
    for workload in (Workload(name, args, kl_coef=0.0) for name in args.workloads):
        run = workload.mindrl(
            lambda steps: len(steps) >= args.steps, "actor.optimizer.lr=0", "actor.optimizer.min_lr=0"
        )
        ours, theirs = _tokens_per_second(run.steps), _tokens_per_second(_vllm(workload, run))
        rows.append([workload.name, ours, theirs, ours / theirs])
    print_table(["", "native, tokens a second", "vLLM", "ratio"], rows)


if __name__ == "__main__":
    main()
