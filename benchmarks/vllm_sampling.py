"""vLLM's time to sample some steps' prompts. Each step adds a line to a file, with mindrl's names."""

import json
import os
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from mindrl.host import usable_cores

# In one process, with no telemetry, and on loopback.
ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
ENVIRONMENT |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# Left to itself, vLLM keeps one core free.
ENVIRONMENT |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
ENVIRONMENT |= {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(usable_cores()))}


def main(results: Path, engine_options: dict[str, Any], steps: list[dict[str, Any]]) -> None:
    """A step has a `workload`'s name, its `prompts` as ids, and `settings` for `SamplingParams`."""
    from vllm import LLM, SamplingParams

    engine = LLM(**engine_options)
    for step in steps:
        engine.reset_prefix_cache()  # as after a weight sync
        settings, start = SamplingParams(logprobs=0, detokenize=False, **step["settings"]), time.perf_counter()
        found = engine.generate([{"prompt_token_ids": ids} for ids in step["prompts"]], settings, use_tqdm=False)
        row = {"workload": step["workload"], "time/rollout": time.perf_counter() - start}
        row["response/length"] = fmean(len(one.token_ids) for result in found for one in result.outputs)
        with open(results, "a") as file:
            file.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), **json.loads(Path(sys.argv[2]).read_text()))
