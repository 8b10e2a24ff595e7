"""The engine class of each backend on each device. They are named here, and imported only by the workers."""

import importlib
from typing import Any

_ANY_DEVICE = None
ENGINES: dict[tuple[str, str | None], str] = {
    ("megatron", _ANY_DEVICE): "mindrl.training.megatron_engine:MegatronEngine",
    ("fsdp2", _ANY_DEVICE): "mindrl.training.fsdp.engine:FsdpEngine",
    ("vllm", _ANY_DEVICE): "mindrl.rollout.vllm.sampler:VllmSampler",
    ("sglang", _ANY_DEVICE): "mindrl.rollout.sglang.sampler:SglangSampler",
}


def engine_class(backend: str, device: str) -> Any:
    module, _, name = (ENGINES.get((backend, device)) or ENGINES[backend, _ANY_DEVICE]).partition(":")
    return getattr(importlib.import_module(module), name)
