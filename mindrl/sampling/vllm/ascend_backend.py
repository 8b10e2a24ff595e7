"""What vllm-ascend needs in order to share a process with the trainer."""

import os
from types import SimpleNamespace
from typing import Any

from mindrl.errors import InputError


def check_allocator() -> None:
    """Refuse expandable segments, with which vllm-ascend cannot sleep.

    torch-npu read the variable when the device was selected, so it is too late to change it here.
    """
    if "expandable_segments:True" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""):
        raise InputError(
            "PYTORCH_NPU_ALLOC_CONF has expandable_segments:True, with which vllm-ascend cannot sleep; "
            "remove that from the environment or cluster.env, or give the engine its own rollout.devices"
        )


def count_expert_ranks_once() -> None:
    """Patch vllm-ascend's choice of MoE communication, so that it sees the true number of expert ranks.

    Under an external launcher `world_size` includes the DP ranks, and vllm-ascend multiplies by them again. On an
    Atlas A2 it would then choose MC2, which needs 16 expert ranks, for as few as 8.
    """
    from vllm_ascend import ascend_forward_context

    select = ascend_forward_context._select_a2_moe_comm_method

    def select_by_true_count(num_tokens: int, vllm_config: Any, mc2_tokens_capacity: int) -> Any:
        parallel = vllm_config.parallel_config
        counted = SimpleNamespace(
            world_size_across_dp=parallel.world_size, pipeline_parallel_size=parallel.pipeline_parallel_size
        )
        config = SimpleNamespace(model_config=vllm_config.model_config, parallel_config=counted)
        return select(num_tokens, config, mc2_tokens_capacity)

    ascend_forward_context._select_a2_moe_comm_method = select_by_true_count
