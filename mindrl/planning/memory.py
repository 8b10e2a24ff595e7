"""What the fullest device of a pool holds in each phase of a step."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mindrl.config.placement import Pool
from mindrl.config.schema import Recipe, RoleConfig
from mindrl.planning import pass_memory
from mindrl.planning.budgets import Budgets, loaded_bytes, role_state
from mindrl.planning.hardware import GB, Hardware
from mindrl.planning.state_memory import Sizes, resident
from mindrl.roles import Role

KINDS = ("weights", "gradients", "optimizer", "activations", "kv_cache", "sync_buffer")
# The phases in which vLLM or SGLang holds memory on the actor's devices.
ENGINE_PHASES = ("sample", "sync", "probe", "score reward_model")
# Where the recipe sets no limit.
ASSUMED_PROMPT_TOKENS = 512


class Batching(NamedTuple):
    """Of one role, with every sample at its longest."""

    dp: int
    tokens: int
    micro_batches: int


class EngineMemory(NamedTuple):
    allowed: int
    weights: int
    cache_per_sequence: int

    @property
    def sequences(self) -> int:
        return max(self.allowed - self.weights, 0) // self.cache_per_sequence


@dataclass
class Estimator:
    recipe: Recipe
    sizes: Mapping[Role, Sizes]
    hardware: Hardware

    def __post_init__(self) -> None:
        dtype, rollout = self.recipe.model.dtype, self.recipe.rollout
        self.width = 4 if dtype == "float32" or (dtype == "auto" and self.hardware.on_cpu) else 2
        self.prompt = self.recipe.data.max_prompt_tokens or ASSUMED_PROMPT_TOKENS
        self.response = rollout.max_new_tokens or 1

    def budgets(self, pool: Pool) -> Budgets:
        roles = {
            name: role
            for name, role in pool.roles.items()
            if name is not Role.SAMPLER or not self.recipe.rollout.uses_server
        }
        states = {
            name: role_state(self.sizes[name], name, role, pool.devices, self.width) for name, role in roles.items()
        }
        free = self.limit([pool]) - sum(loaded_bytes(roles[name], state) for name, state in states.items())
        longest, own = self.prompt + self.response, Pool(pool.devices, roles)
        return Budgets(self.recipe, self.sizes, own, self.width, self.hardware.traits, free, longest)

    def batching(self, name: Role, budgets: Budgets) -> Batching:
        recipe, role = self.recipe, budgets.pool.roles[name]
        dp = budgets.pool.devices // role.parallel.replica_size
        updates = (recipe.critic.updates_per_step if name is Role.CRITIC else None) or recipe.algorithm.updates_per_step
        samples = math.ceil(recipe.samples_per_step / (updates if name.is_trained else 1) / dp)
        group = min(recipe.rollout.samples_per_prompt, samples)
        budget = max(budgets.token_budget(name), self.prompt + self.response)
        beside_prompt = min((budget - self.prompt) // self.response, group)
        bundle, bundles = self.prompt + beside_prompt * self.response, math.ceil(samples / beside_prompt)
        together = min(budget // bundle, bundles)
        return Batching(dp, together * bundle, math.ceil(bundles / together))

    @cached_property
    def engine(self) -> EngineMemory:
        """A vLLM or SGLang rank."""
        rollout, sizes = self.recipe.rollout, self.sizes[Role.ACTOR]
        width = self.width if rollout.dtype == "auto" else 4 if rollout.dtype == "float32" else 2
        # The engines split each expert over the TP ranks that expert parallelism leaves.
        etp = max(rollout.parallel.tp // rollout.parallel.ep, 1)
        role = RoleConfig(parallel=rollout.parallel.model_copy(update={"etp": etp}))
        weights = max(sizes.state(role, 1, rank, width, False).weights for rank in range(rollout.parallel.pp))
        per_token = pass_memory.cache_bytes_per_token(sizes.shape, rollout.parallel, width)
        longest = rollout.max_model_len or self.prompt + self.response
        allowed = int(rollout.memory_fraction * self.hardware.memory)
        if self.hardware.on_cpu and rollout.engine == "vllm":  # whose cache there holds `max_sequences`
            allowed = weights + rollout.sequences_at_a_time(self.hardware.traits) * per_token * longest
        return EngineMemory(allowed, weights, per_token * longest)

    def engine_warnings(self) -> list[str]:
        engine, rollout = self.engine, self.recipe.rollout
        share = f"{rollout.memory_fraction:g} of {self.hardware.name} ({engine.allowed / GB:.0f} GB)"
        remedy = "raise rollout.parallel.tp or rollout.memory_fraction"
        if engine.weights > engine.allowed:
            return [f"the sampler's {engine.weights / GB:.0f} GB of weights do not fit {share}; {remedy}"]
        if engine.sequences == 0:
            return [f"beside the sampler's weights, {share} has no room for the KV cache of one sequence; {remedy}"]
        return []

    def _sampling(self, budgets: Budgets) -> Counter[str]:
        rollout = self.recipe.rollout
        if not budgets.sampled:
            engine = self.engine
            return Counter(weights=engine.weights, kv_cache=max(engine.allowed - engine.weights, 0))
        role, tokens = budgets.pool.roles[budgets.sampled], max(budgets.cache_tokens, budgets.longest)
        if self.hardware.on_cpu:  # where it grows with the tokens drawn
            prompts = min(budgets.groups_per_replica, math.ceil(budgets.sequences / rollout.samples_per_prompt) + 1)
            tokens = min(tokens, prompts * self.prompt + budgets.sequences * self.response)
        is_frugal = role.lora.is_on or role.offload.parameters or role.backend != "megatron"
        packs = self.hardware.on_cpu and self.recipe.cluster.cpu_gemm != "default" and not is_frugal
        return Counter(
            weights=packs * self.sizes[Role.ACTOR].state(role, budgets.pool.devices, 0, self.width, False).weights,
            kv_cache=tokens * budgets.bytes_per_token,
            activations=budgets.sampling_bytes,
        )

    def _sync(self) -> Counter[str]:
        shape = self.sizes[Role.ACTOR].shape
        largest = max(shape.vocab_size, 2 * shape.ffn_size) * shape.hidden_size * self.width
        return Counter(sync_buffer=2 * max(int(self.recipe.rollout.sync.bucket_mb * 2**20), largest))

    def _working(self, name: Role, budgets: Budgets, rank: int, training: bool) -> Counter[str]:
        role, shape, traits = budgets.pool.roles[name], self.sizes[name].shape, self.hardware.traits
        batching = self.batching(name, budgets)
        gathered = 2 * self.sizes[name].largest_layer(role.parallel.layout) * self.width * (role.backend == "fsdp2")
        if not training:
            held = pass_memory.forward_bytes(shape, role, batching.tokens, self.width, traits)
        else:
            held = pass_memory.training_bytes(shape, role, rank, *batching[1:], self.width, traits)
        return Counter(activations=held, weights=gathered)

    def _device_phases(self, pool: Pool, budgets: Budgets, device: int) -> dict[str, Counter[str]]:
        recipe, rollout = self.recipe, self.recipe.rollout
        ranks = {name: device * role.parallel.pp // pool.devices for name, role in pool.roles.items()}
        states = {
            name: self.sizes[name].state(role, pool.devices, ranks[name], self.width, name.is_trained)
            for name, role in pool.roles.items()
            if not (name is Role.SAMPLER and rollout.uses_server)
        }

        def holding(working: Role | None = None, training: bool = False) -> Counter[str]:
            held = (resident(pool.roles[n], s, n == working, n == working and training) for n, s in states.items())
            return sum(held, Counter[str]())

        phases = {}
        generating = Role.SAMPLER if rollout.devices else Role.ACTOR
        samples = recipe.generates_rollouts and not rollout.urls and generating in pool.roles
        if samples:
            phases["sample"] = holding(None if rollout.uses_server else generating) + self._sampling(budgets)
        for name in (name for name in states if name is not Role.SAMPLER):
            training = name.is_trained
            working = self._working(name, budgets, ranks[name], training)
            phases[f"{'update' if training else 'score'} {name}"] = holding(name, training) + working
        if (rollout.uses_server or Role.SAMPLER in recipe.roles()) and (samples or Role.ACTOR in pool.roles):
            awake = Counter(weights=self.engine.weights if samples and rollout.uses_server else 0)
            phases["sync"] = holding(Role.ACTOR) + awake + self._sync()
        if samples and rollout.shares_devices:
            # The engine sleeps only once the samples have their rewards.
            probing = holding(Role.ACTOR) + self._working(Role.ACTOR, budgets, ranks[Role.ACTOR], training=False)
            phases["probe"] = probing + self._sampling(budgets)
            if Role.REWARD_MODEL in states:
                phases["score reward_model"] += self._sampling(budgets)
        if samples and budgets.sampled and budgets.cache_tokens <= budgets.tokens_beside_training:
            for held in phases.values():
                held["kv_cache"] = phases["sample"]["kv_cache"]
        return phases

    def phases(self, pool: Pool) -> dict[str, dict[str, int]]:
        """By phase, the bytes of each kind and their `total`."""
        stages = math.lcm(*(role.parallel.pp for role in pool.roles.values()))
        budgets = self.budgets(pool)
        by_device = [self._device_phases(pool, budgets, stage * pool.devices // stages) for stage in range(stages)]
        fullest = {phase: max((device[phase] for device in by_device), key=Counter.total) for phase in by_device[0]}
        return {
            phase: {**{kind: held[kind] for kind in KINDS}, "total": held.total()} for phase, held in fullest.items()
        }

    def limit(self, pools: list[Pool]) -> int:
        """On CPU, the processes share one memory."""
        return self.hardware.memory // (sum(pool.devices for pool in pools) if self.hardware.on_cpu else 1)
