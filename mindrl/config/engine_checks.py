"""What each rollout engine can be asked for."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from mindrl.config.schema import Recipe, Rollout

# Options that mindrl depends on, with the recipe key to set instead, where there is one.
_RESERVED = {
    "vllm": {
        "tensor_parallel_size": "rollout.parallel.tp",
        "pipeline_parallel_size": "rollout.parallel.pp",
        "data_parallel_size": "rollout.parallel.ep",
        "enable_expert_parallel": "rollout.parallel.ep",
        "dtype": "rollout.dtype",
        "max_model_len": "rollout.max_model_len",
        "enable_return_routed_experts": "rollout.replay_routes",
        "model": "model.path",
        **dict.fromkeys(("distributed_executor_backend", "logprobs_mode", "load_format", "enable_sleep_mode"), ""),
        **dict.fromkeys(("enable_eplb", "expert_placement_strategy"), ""),
    },
    "sglang": {
        "tp_size": "rollout.parallel.tp",
        "ep_size": "rollout.parallel.ep",
        "dtype": "rollout.dtype",
        "enable_return_routed_experts": "rollout.replay_routes",
        "model_path": "model.path",
        **dict.fromkeys(("host", "port", "api_key", "pp_size", "dp_size", "nnodes", "base_gpu_id", "load_format"), ""),
    },
}


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.username
    except ValueError:
        return False


def _layout_rules(rollout: Rollout) -> Iterator[tuple[object, str]]:
    parallel = rollout.parallel
    name = f"rollout.parallel: {rollout.engine}"
    yield parallel.cp > 1 or parallel.vpp > 1 or parallel.layers, f"{name} takes no cp, vpp or layers"
    if rollout.engine == "vllm":
        whole = parallel.ep % parallel.tp == 0 and parallel.etp == 1
        yield parallel.ep > 1 and not whole, f"{name} needs an ep of 1, or a multiple of tp with an etp of 1"
        yield rollout.replay_routes and parallel.pp > 1, f"{name} reports no routes with a pp above 1"
    else:
        yield parallel.pp > 1, f"{name} takes new weights only with a pp of 1"
        yield parallel.tp % parallel.ep, f"{name} needs an ep that divides tp"


def engine_rules(recipe: Recipe) -> Iterator[tuple[object, str]]:
    """Yield each rule about the rollout engine as (truthy if the recipe breaks it, its message)."""
    rollout = recipe.rollout
    yield (
        rollout.max_staleness
        and not (recipe.replays or rollout.devices or (rollout.engine == "sglang" and rollout.urls)),
        "rollout.max_staleness needs a sampler that can work while the actor trains: set rollout.devices",
    )
    yield (
        rollout.engine == "vllm" and not rollout.eager and recipe.cluster.env.get("TASK_QUEUE_ENABLE") == "2",
        "cluster.env.TASK_QUEUE_ENABLE is 2, which forbids Ascend's graphs; set it to 1, or rollout.eager=true",
    )
    for url in rollout.urls:
        yield not _is_url(url), f"rollout.urls: {url!r} is not like http://HOST:PORT; a key goes in SGLANG_API_KEY"
    yield rollout.urls and rollout.devices, "rollout.urls and rollout.devices exclude each other"
    yield rollout.urls and rollout.engine == "vllm", "rollout.urls is for SGLang; mindrl starts vLLM itself"
    if rollout.uses_server and not rollout.urls:
        yield from _layout_rules(rollout)
        for option, key in _RESERVED[rollout.engine].items():
            advice = f"set {key} instead" if key else "weight sync or the log-probs depend on it"
            yield option in rollout.engine_options, f"rollout.engine_options.{option} cannot be set: {advice}"
