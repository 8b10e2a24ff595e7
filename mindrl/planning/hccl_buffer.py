"""Whether the tokens that vllm-ascend sends to experts fit HCCL's buffer, on an A3."""

import math
import os

from checkpoint_convert.shape import ModelShape
from mindrl.config.schema import Recipe
from mindrl.planning.hardware import A3
from mindrl.planning.state_memory import round_up

_DEFAULT_MIB = 200
# vllm-ascend decodes at most so many tokens of a rank through MC2, its fused dispatch and combine.
_MOST_TOKENS = 512


def mc2_mib(shape: ModelShape, tokens: int) -> int:
    """The MiB of HCCL buffer that CANN's MoeDistributeDispatchV2 demands when every rank sends `tokens`."""
    assert shape.experts
    # A dispatched token carries its scale and its indices.
    dispatched = round_up(round_up(2 * shape.hidden_size, 32) + 44, 512)
    combined = round_up(2 * shape.hidden_size, 512)
    double_buffered = 2 * tokens * (dispatched * shape.experts.count + combined * shape.experts.per_token)
    return math.ceil(double_buffered / 2**20)


def hccl_buffer_warnings(recipe: Recipe, shape: ModelShape) -> list[str]:
    """A warning if HCCL_BUFFSIZE is too small for vLLM to decode with expert parallelism, or else nothing."""
    rollout = recipe.rollout
    if rollout.engine != "vllm" or rollout.parallel.ep == 1 or not shape.experts:
        return []
    sequences = rollout.sequences_at_a_time(A3.traits)
    needed = mc2_mib(shape, min(math.ceil(sequences / rollout.parallel.tp), _MOST_TOKENS))
    given = recipe.cluster.env.get("HCCL_BUFFSIZE") or os.environ.get("HCCL_BUFFSIZE") or str(_DEFAULT_MIB)
    if given.isdecimal() and int(given) >= needed:
        return []
    return [
        f"decoding {sequences} sequences with expert parallelism needs an HCCL_BUFFSIZE of {needed}, and it is "
        f"{given}; raise cluster.env.HCCL_BUFFSIZE, or lower rollout.max_sequences"
    ]
