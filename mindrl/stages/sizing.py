"""The sizes that follow free memory. They are settled once the roles are loaded, and kept with the run."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import torch

from mindrl.config.placement import Pool
from mindrl.planning.budgets import Budgets
from mindrl.planning.state_memory import Sizes
from mindrl.stages.inputs import Inputs
from mindrl.training.checkpoints import RunState
from mindrl.training.role import RoleHandle
from mindrl.training.spec import NativeSamplerSpec
from patches import Device

log = logging.getLogger("mindrl")
# The rest is for fragmentation, and for the buffers that libraries and collectives take on their first use.
_USABLE_SHARE = 0.85
# Free memory differs a little from launch to launch. To keep its sizes, a resumed run may take so much more.
_SLACK = 1.1
_NO_REPEAT = "so the run will not repeat bit for bit"


def _budgets(inputs: Inputs, roles: Mapping[str, RoleHandle], pool: Pool, on_cpu: bool) -> Budgets:
    own = [roles[name] for name in pool.roles]
    calls = [role.workers.submit(None, "free_memory", [()] * role.workers.size) for role in own]
    # On CPU, the processes share one memory.
    free = min(min(call.result()) for call in calls) // (pool.devices if on_cpu else 1)
    sizes = {name: Sizes(role.spec.model) for name, role in roles.items()}
    width = getattr(torch, own[0].spec.dtype).itemsize
    longest = inputs.sampling_context
    is_unbounded = longest == inputs.context and not inputs.recipe.data.max_prompt_tokens
    return Budgets(inputs.recipe, sizes, pool, width, on_cpu, int(_USABLE_SHARE * free), longest, is_unbounded)


def _set_token_budget(role: RoleHandle, budgets: Budgets, device: Device, state: RunState) -> None:
    budget, smaller = budgets.token_budget(role.name), list[int]()
    if role.spec.role.max_tokens_per_micro_batch == "auto":
        key = f"{role.name} {device.name} tp={role.parallel.tp} cp={role.parallel.cp}"
        saved = state.token_budgets.setdefault(key, budget)
        if not budgets.on_cpu and saved > budgets.largest_token_budget(role.name, _SLACK):
            log.warning("the %s's saved micro-batches of %d tokens no longer fit, %s", role.name, saved, _NO_REPEAT)
            state.token_budgets[key] = budget
        budget = budgets.settled[role.name] = state.token_budgets[key]
        if budgets.on_cpu:  # which multiplies a few hundred rows as fast as many
            smaller = [max(budget // parts, 512) for parts in (3, 2)]
    role.spec = replace(role.spec, token_budget=budget, smaller_budgets=tuple(smaller))


def _cache_tokens(role: RoleHandle, budgets: Budgets, device: Device, state: RunState) -> int:
    """The size decides which sequences are preempted, and so the rounding of their log-probs."""
    if budgets.recipe.rollout.kv_cache_tokens != "auto":
        return budgets.cache_tokens
    key = f"kv cache {device.name} tp={role.parallel.tp} pp={role.parallel.pp} {budgets.sequences}x{budgets.longest}"
    saved = state.token_budgets.setdefault(key, budgets.cache_tokens)
    if not budgets.on_cpu and saved > max(_SLACK * budgets.tokens_alone, budgets.cache_tokens):
        log.warning("the saved KV cache of %d tokens no longer fits, %s", saved, _NO_REPEAT)
        state.token_budgets[key] = budgets.cache_tokens
    return state.token_budgets[key]


def _add_native_sampler(role: RoleHandle, budgets: Budgets, device: Device, state: RunState) -> None:
    rollout, tokens = budgets.recipe.rollout, _cache_tokens(role, budgets, device, state)
    spec = NativeSamplerSpec(
        max_sequences=rollout.sequences_at_a_time(budgets.on_cpu),
        cache_tokens=tokens,
        prefill_tokens=budgets.prefill_tokens,
        longest_sequence=budgets.longest,
        keeps_cache=device.can_capture and tokens <= _SLACK * budgets.tokens_beside_training,
        longest_beside_cache=budgets.longest_beside_cache,
        captures_graphs=budgets.can_capture,
        has_turns=bool(rollout.environment.name),
    )
    role.cache_tokens = tokens
    role.workers.submit(None, "add_native_sampler", [(role.name, spec)] * role.workers.size).result()
    log.info(
        "sampler: native, up to %d sequences at a time, with a KV cache of up to %d tokens (%.1f GB) that is %s",
        *(spec.max_sequences, tokens, tokens * budgets.bytes_per_token / 1e9),
        "kept for its graphs" if spec.keeps_cache else "freed after sampling",
    )
    if tokens < budgets.longest:
        log.warning(
            "a sequence may have %d tokens, and the run stops at one that outgrows the KV cache", budgets.longest
        )


def size_to_memory(
    inputs: Inputs, roles: Mapping[str, RoleHandle], pools: list[Pool], device: Device, state: RunState
) -> None:
    """Give each role its token budget, and start the native sampler with its KV cache."""
    for pool in pools:
        loaded = {name: role for name, role in pool.roles.items() if name in roles and not roles[name].spec.rollout}
        if not loaded:
            continue
        budgets = _budgets(inputs, roles, replace(pool, roles=loaded), device.name == "cpu")
        for name in loaded:
            _set_token_budget(roles[name], budgets, device, state)
        if budgets.sampled and inputs.generates:
            _add_native_sampler(roles[budgets.sampled], budgets, device, state)
