"""The driver's own work in a step of 6,144 samples of 10k tokens over 256 simulated ranks.

The driver's code is the real one. Ranks answer at once, with arrays of the right sizes. What Ray
would serialise is serialised, and the time that the stand-in ranks take is subtracted.
"""

import argparse
import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.measure import print_table
from checkpoint_convert.model_config import parse_model_config
from mindrl.checkpoints.state import RunState
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Recipe
from mindrl.data.sample import Sample
from mindrl.inputs.code import load_algorithm
from mindrl.protocol.results import UpdateResult
from mindrl.protocol.specs import EngineSpec
from mindrl.reporting.metrics import sample_metrics
from mindrl.roles import Role
from mindrl.stages import ray_grpo
from mindrl.stages.step import Step

MODEL = {"model_type": "llama", "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128}
MODEL |= {"num_hidden_layers": 61, "vocab_size": 129280}


class SimulatedRanks:
    size = 256

    def __init__(self) -> None:
        self.seconds, self.bytes = 0.0, 0

    def submit(self, engine: str | None, method: str, arguments: Sequence[tuple[Any, ...]]) -> Any:
        results: list[Any] = []
        for share in {id(own[0]): own[0] for own in arguments}.values():
            buffers: list[pickle.PickleBuffer] = []
            self.bytes += len(pickle.dumps(share, 5, buffer_callback=buffers.append))
            self.bytes += len(b"".join(buffer.raw() for buffer in buffers))  # the copy into the object store
            start = time.perf_counter()
            arrays = (np.full(sample.live_count, -1.0, np.float32) for batch in share for sample in batch)
            outputs = [{"logprobs": array, "entropy": -array} for array in arrays]
            self.bytes += sum(2 * output["entropy"].nbytes for output in outputs)
            results.append(outputs if method == "score" else UpdateResult(outputs))
            self.seconds += time.perf_counter() - start
        return SimpleNamespace(result=lambda: results)


def _time_step(prompt_length: int, response_length: int) -> list[object]:
    actor = {"parallel": {"tp": 4, "pp": 8}}
    settings = {"model": {"path": "-"}, "rollout": {"engine": "replay"}, "algorithm": {"kl_coef": 0.2}, "actor": actor}
    recipe, ranks, random = Recipe.model_validate(settings), SimulatedRanks(), np.random.default_rng(0)
    inputs: Any = SimpleNamespace(recipe=recipe, algorithm=load_algorithm(recipe))  # all that a step reads of them
    spec = EngineSpec(recipe.actor, parse_model_config(MODEL), None, "bfloat16", True, 1.0)
    roles = {name: RoleHandle(name, replace(spec, token_budget=10240), ranks) for name in recipe.roles()}
    samples = []
    for group in range(384):
        prompt = random.integers(0, 129280, prompt_length, dtype=np.int32)
        for _ in range(16):
            response = random.integers(0, 129280, response_length, dtype=np.int32)
            logprobs = -random.random(response_length, dtype=np.float32)
            samples.append(Sample(group, prompt, response, sampler_logprobs=logprobs, reward=float(random.integers(2))))

    step = Step(1, inputs, roles, RunState(kl_coef=0.2, roles={Role.ACTOR: {"applied_updates": 0}}))
    start = time.perf_counter()
    sample_metrics(samples)
    rollouts: Any = SimpleNamespace(update_weights=lambda step: None, generate=lambda step: samples)
    ray_grpo.train_step(step, rollouts)
    return [f"{prompt_length} + {response_length}", time.perf_counter() - start - ranks.seconds, ranks.bytes / 1e9]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_table(
        ["prompt + response", "driver's seconds", "GB through it"], [_time_step(8192, 2048), _time_step(1024, 9216)]
    )


if __name__ == "__main__":
    main()
