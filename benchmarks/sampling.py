"""Native sampling beside vLLM's, on the same prompts and cores. It needs vLLM in this environment."""

import json
import os
import sys
import time
from pathlib import Path
from statistics import fmean

from benchmarks.measure import measure, print_table
from benchmarks.workloads import NEW_TOKENS, Workload, arguments
from mindrl.host import usable_cores


def _vllm(model: str, prompts: Path, new_tokens: int) -> None:
    from vllm import LLM, SamplingParams

    engine = LLM(model, dtype="float32", enforce_eager=True, max_model_len=1024, kv_cache_memory_bytes=2**30)
    rates = []
    for step in json.loads(prompts.read_text()):
        engine.reset_prefix_cache()  # as after a weight sync
        settings, start = SamplingParams(n=8, max_tokens=new_tokens, logprobs=0, detokenize=False), time.perf_counter()
        results = engine.generate([{"prompt_token_ids": ids} for ids in step], settings, use_tqdm=False)
        tokens = sum(len(one.token_ids) for result in results for one in result.outputs)
        rates.append(tokens / (time.perf_counter() - start))
    prompts.write_text(json.dumps(rates))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=list(NEW_TOKENS), default=list(NEW_TOKENS))
    parser.add_argument("--as-peer", nargs=3, help="for the benchmark's own use")
    args = parser.parse_args()
    if args.as_peer:
        return _vllm(args.as_peer[0], Path(args.as_peer[1]), int(args.as_peer[2]))
    rows = []
    for workload in (Workload(name, args, kl_coef=0.0) for name in args.workloads):
        run = workload.mindrl(
            lambda steps: len(steps) >= args.steps, "actor.optimizer.lr=0", "actor.optimizer.min_lr=0"
        )
        ours = fmean(32 * step["response/length"] / step["time/rollout"] for step in run.steps[1:])
        prompts = workload.data.with_name("ids.json")
        prompts.write_text(json.dumps([[row["prompt_ids"] for row in step[::8]] for step in run.rollouts]))
        peer = [
            "env",
            "VLLM_ENABLE_V1_MULTIPROCESSING=0",
            "DO_NOT_TRACK=1",
            "GLOO_SOCKET_IFNAME=lo",
            "HF_HUB_OFFLINE=1",
        ]
        # Left to itself, vLLM keeps one core free.
        peer += [
            "VLLM_CPU_OMP_THREADS_BIND=nobind",
            f"OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', usable_cores())}",
        ]
        measure([*peer, sys.executable, "-m", __spec__.name, "--as-peer", workload.model, prompts, workload.new_tokens])
        theirs = fmean(json.loads(prompts.read_text())[1:])
        rows.append([workload.name, ours, theirs, ours / theirs])
    print_table(["", "native, tokens a second", "vLLM", "ratio"], rows)


if __name__ == "__main__":
    main()
