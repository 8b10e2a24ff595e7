"""The engine class of each backend. They are named here, and imported only by the workers that need them."""

import importlib
from typing import Any

ENGINES = {
    "megatron": "mindrl.training.megatron_engine:MegatronEngine",
    "fsdp2": "mindrl.training.fsdp.engine:FsdpEngine",
    "vllm": "mindrl.sampling.vllm.sampler:VllmSampler",
    "sglang": "mindrl.sampling.sglang.sampler:SglangSampler",
}


def engine_class(backend: str) -> Any:
    """The `RoleEngine` for a role's `backend` or for `rollout.engine`."""
    module, _, name = ENGINES[backend].partition(":")
    return getattr(importlib.import_module(module), name)
