"""A rank's memory for one update on a long sequence, by length and context parallel size."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from benchmarks.measure import print_table
from benchmarks.random_model import write_llama
from mindrl.algorithms.objectives import PolicyObjective
from mindrl.config.schema import Recipe
from mindrl.data.sample import Sample
from mindrl.driver.roles import locate_weights, start_roles
from mindrl.driver.session import open_session
from mindrl.protocol.engines import RoleEngine
from mindrl.roles import Role

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}


def _growth(model: Path, cp: int, lengths: list[int]) -> list[float]:
    """MiB by which the busiest rank's peak exceeds its peak on a few tokens, for rising lengths."""
    cluster = {"device": "cpu", "devices": cp}
    actor = {"parallel": {"cp": cp}, "max_tokens_per_micro_batch": 2 * max(lengths)}
    recipe = Recipe.model_validate(
        {"model": {"path": str(model)}, "rollout": {"engine": "replay"}, "actor": actor, "cluster": cluster}
    )
    with ExitStack() as stack:
        session = open_session(recipe, stack)
        role = start_roles(session, locate_weights(session))[Role.ACTOR]
        objective = PolicyObjective(recipe.algorithm, session.inputs.algorithm.policy_loss, 0.0)
        random, peaks = np.random.default_rng(0), []
        for length in (64, *lengths):
            # Half prompt, and two responses of a quarter each.
            prompt, columns = random.integers(0, 4096, length // 2), {"advantages": 1.0, "weights": 1 / length}
            samples = [Sample(0, prompt, random.integers(0, 4096, length // 4), columns=columns) for _ in range(2)]
            role.start_update(samples, objective, 1e-6)()
            peaks.append(max(usage.peak for usage in role.engine.call(RoleEngine.take_usage).result()) / 2**20)
    return [peak - peaks[0] for peak in peaks[1:]]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # With this, glibc gives freed tensors straight back, so that a process's peak is of what was in use.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"})
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        write_llama(model, torch.float32, num_hidden_layers=4, vocab_size=4096, max_position_embeddings=65536, **SHAPE)
        growths = {cp: _growth(model, cp, [4096, 40960]) for cp in (1, 2, 4)}
    rows = [[cp, short, long, long / short, long / growths[1][1]] for cp, (short, long) in growths.items()]
    print_table(["cp", "MiB at 4k tokens", "MiB at 40k", "40k / 4k", "40k / the same at cp=1"], rows)


if __name__ == "__main__":
    main()
