"""A recipe's rollout section as vLLM's arguments and environment."""

import os
from typing import Any

from mindrl.config.schema import Parallel
from mindrl.errors import InputError
from mindrl.planning.pass_memory import cache_bytes_per_token
from mindrl.rollout.sync.plan import width
from mindrl.training.spec import EngineSpec

_CPU_BLOCK = 128


def expert_replicas(parallel: Parallel) -> int:
    """vLLM's data parallel size: the replicas that share their experts."""
    return max(parallel.ep // parallel.tp, 1)


def vllm_environment(parallel: Parallel, rank: int, index: int) -> dict[str, str]:
    environment = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # vllm-ascend refuses to wake or reload weights that it has laid out as NZ.
        "VLLM_ASCEND_ENABLE_NZ": "0",
        # vLLM derives its data parallel rank from this, and knows of one set of expert shards only.
        "RANK": str(rank % (expert_replicas(parallel) * parallel.tp * parallel.pp)),
        "LOCAL_RANK": str(index),
    }
    # Its warm-up needs nvcc, and seeded requests never use it.
    environment["VLLM_USE_FLASHINFER_SAMPLER"] = os.environ.get("VLLM_USE_FLASHINFER_SAMPLER", "0")
    if expert_replicas(parallel) > 1:
        # The V2 runner skips the replicas' collective in a step with nothing scheduled, and the others then hang.
        environment["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    return environment


def _with_defaults(options: dict[str, Any], key: str, defaults: dict[str, Any]) -> dict[str, Any]:
    given = options.get(key) or {}
    if not isinstance(given, dict):
        raise InputError(f"rollout.engine_options.{key} must be a mapping, not {given!r}")
    return defaults | given


def _ascend_options(options: dict[str, Any]) -> dict[str, Any]:
    # Binding would pin the trainer's threads too, and as root it stops the machine's irqbalance.
    additional = _with_defaults(options, "additional_config", {"enable_cpu_binding": False})
    # Piecewise graphs take a stream for each layer and batch size, and a deep model runs out of them.
    graphs = {} if options["enforce_eager"] else {"cudagraph_mode": "FULL_DECODE_ONLY"}
    return {
        "additional_config": additional | {"weight_nz_mode": 0},
        "compilation_config": _with_defaults(options, "compilation_config", graphs),
    }


def vllm_options(spec: EngineSpec, folder: str, device: str) -> dict[str, Any]:
    """`device` is vLLM's platform."""
    config, parallel = spec.rollout, spec.role.parallel
    assert config and config.max_model_len
    max_sequences = config.sequences_at_a_time(device == "cpu")
    options: dict[str, Any] = {
        "model": folder,
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "distributed_executor_backend": "external_launcher",
        "logprobs_mode": "raw_logprobs",
        "seed": 0,
        "dtype": spec.dtype,
        "tensor_parallel_size": parallel.tp,
        "pipeline_parallel_size": parallel.pp,
        "data_parallel_size": expert_replicas(parallel),
        "enable_expert_parallel": parallel.ep > 1,
        "gpu_memory_utilization": config.memory_fraction,
        "max_model_len": config.max_model_len,
        "max_num_seqs": max_sequences,
        "max_num_batched_tokens": config.max_batched_tokens,
        "enforce_eager": config.eager or device == "cpu",
        "enable_prefix_caching": config.prefix_caching,
        "enable_sleep_mode": config.shares_devices and device != "cpu",
        "enable_return_routed_experts": config.replay_routes,
    }
    if device == "cpu":
        # Otherwise every rank would take its fraction of the whole machine's memory.
        tokens = (max_sequences + 1) * -(-config.max_model_len // _CPU_BLOCK) * _CPU_BLOCK
        options["kv_cache_memory_bytes"] = tokens * cache_bytes_per_token(spec.model.shape, parallel, width(spec.dtype))
    if spec.adapters:
        # vLLM takes 8, or a power of two above it.
        options |= {"enable_lora": True, "max_lora_rank": max(1 << (spec.adapters.rank - 1).bit_length(), 8)}
    options |= config.engine_options
    if device == "npu":
        options |= _ascend_options(options)
    if device == "cuda":
        # The trainer's logits are float32, and bfloat16 would round one of 20 by up to 0.06.
        options["hf_overrides"] = _with_defaults(options, "hf_overrides", {"head_dtype": "float32"})
    return options
