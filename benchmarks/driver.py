"""The driver's own work in a step of 6,144 samples of up to 10k tokens over 256 simulated ranks.

The driver's code is the real one. In training, ranks answer at once, with arrays of the right sizes, and what Ray would
serialise is serialised. In sampling they are 64 replicas on a simulated clock. The stand-ins' own time is subtracted.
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
from benchmarks.simulated_replicas import MODEL, SimulatedReplicas, generate, long_tailed_lengths
from checkpoint_convert.model_config import parse_model_config
from mindrl.checkpoints.state import RunState
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Recipe
from mindrl.data.sample import Sample
from mindrl.inputs.code import load_algorithm
from mindrl.inputs.run_length import RunLength
from mindrl.protocol.results import UpdateResult
from mindrl.protocol.specs import EngineSpec
from mindrl.reporting.metrics import sample_metrics
from mindrl.roles import Role
from mindrl.stages import ray_grpo
from mindrl.stages.step import Step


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


def time_step(prompt_length: int, response_length: int, groups: int = 384) -> tuple[float, int]:
    """The driver's seconds, and the bytes that go through it."""
    actor = {"parallel": {"tp": 4, "pp": 8}}
    settings = {"model": {"path": "-"}, "rollout": {"engine": "replay"}, "algorithm": {"kl_coef": 0.2}, "actor": actor}
    recipe, random = Recipe.model_validate(settings), np.random.default_rng(0)
    ranks: Any = SimulatedRanks()
    # All that a step reads of its inputs.
    inputs: Any = SimpleNamespace(recipe=recipe, algorithm=load_algorithm(recipe), length=RunLength(steps=1))
    spec = EngineSpec(recipe.actor, parse_model_config(MODEL), None, "bfloat16", True, 1.0)
    roles = {name: RoleHandle(name, replace(spec, token_budget=10240), ranks) for name in recipe.roles()}
    samples = []
    for group in range(groups):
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
    return time.perf_counter() - start - ranks.seconds, ranks.bytes


def _time_sampling(max_sequences: int, by_room: bool) -> list[object]:
    """The driver hears of a sample up to four passes after its end."""
    ranks = SimulatedReplicas(64, max_sequences, long_tailed_lengths(384, 16, longest=9216, seed=0), period=4)
    start = time.perf_counter()
    generate(ranks, prompt_length=1024, by_room=by_room)
    seconds = time.perf_counter() - start - ranks.seconds
    return [max_sequences, "by room" if by_room else "all at once", ranks.now, ranks.idle_passes, ranks.calls, seconds]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for prompt_length, response_length in ((8192, 2048), (1024, 9216)):
        seconds, size = time_step(prompt_length, response_length)
        rows.append([f"{prompt_length} + {response_length}", seconds, size / 1e9])
    print_table(["prompt + response", "driver's seconds", "GB through it"], rows)
    print_table(
        ["max_sequences", "dealt", "passes", "idle while requests wait", "calls to ranks", "driver's seconds"],
        [_time_sampling(max_sequences, by_room) for max_sequences in (32, 64) for by_room in (True, False)],
    )


if __name__ == "__main__":
    main()
