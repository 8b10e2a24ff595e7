"""How a pool's free memory is shared out: the automatic token budgets, and the native sampler's KV cache.

A run measures the free memory once its roles are loaded. A plan estimates it.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field

from mindrl.config.placement import PREFILL_CONTEXT_FACTOR, Pool, cpu_token_budget
from mindrl.config.schema import Recipe, RoleConfig
from mindrl.planning import pass_memory
from mindrl.planning.state_memory import Sizes, State, resident
from mindrl.roles import Role
from patches.devices.traits import Traits

# An automatic budget is a multiple of the first, for each CP rank. Above the second, matmuls get no faster.
_BUDGET_STEP, _MOST_TOKENS = 512, 16384
# What a sequence may hold beyond its tokens: a copy of its prompt's last page, and the rest of its own last one.
_PAGE_SLACK = 2 * 128
_BYTES_A_LOGIT, _BYTES_A_LOGIT_WITH_TOP_P = 16, 40
# The fp32 partial results that CUDA's paged attention has room for in a row.
_ATTENTION_PARTS = 24
_USUAL_PROMPT_TOKENS = 4096
# The cache stays allocated if that leaves it at least this share of what it could have alone.
_LEAST_KEPT_SHARE = 1 / 3


def role_state(sizes: Sizes, name: Role, role: RoleConfig, devices: int, width: int) -> State:
    """Of the fullest pipeline stage."""
    ranks = {0, role.parallel.pp - 1}
    return max((sizes.state(role, devices, rank, width, name.is_trained) for rank in ranks), key=sum)


def loaded_bytes(role: RoleConfig, state: State) -> int:
    """What a role holds once it is loaded. FSDP2 and LoRA make their gradients only during an update."""
    idle = resident(role, state, working=False, training=False)
    return idle.total() - (idle["gradients"] if role.backend == "fsdp2" or role.lora.is_on else 0)


@dataclass
class Budgets:
    recipe: Recipe
    sizes: Mapping[Role, Sizes]
    pool: Pool
    # The bytes of a weight.
    width: int
    traits: Traits
    # The bytes that passes and the cache may take on a device.
    free: int
    # A prompt with its response.
    longest: int
    # Whether only the model's context bounds the prompts, so that `longest` is far above the usual.
    is_unbounded: bool = False
    # Token budgets that are settled already, by role.
    settled: dict[Role, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sampler = Role.SAMPLER if Role.SAMPLER in self.sizes else Role.ACTOR
        # The role whose model the native sampler uses, if that is in this pool.
        self.sampled = sampler if self.recipe.samples_natively and sampler in self.pool.roles else None
        # Each layout has its own process, whose allocator keeps what it has once taken.
        self.room = self.free // (len({role.parallel.process_key for role in self.pool.roles.values()}) or 1)

    def _returning_bytes(self, name: Role, training: bool) -> int:
        """Offloaded state that comes back while the role works, and FSDP2's gathered weights."""
        role, sizes = self.pool.roles[name], self.sizes[name]
        state = role_state(sizes, name, role, self.pool.devices, self.width)
        returning = resident(role, state, working=True, training=training).total() - loaded_bytes(role, state)
        return returning + (
            2 * sizes.largest_layer(role.parallel.layout) * self.width if role.backend == "fsdp2" else 0
        )

    def _pass_bytes(self, name: Role, tokens: int) -> int:
        role, shape = self.pool.roles[name], self.sizes[name].shape
        if not name.is_trained:
            return pass_memory.forward_bytes(shape, role, tokens, self.width, self.traits)
        pp = role.parallel.pp
        return max(
            pass_memory.training_bytes(shape, role, rank, tokens, 4 * pp, self.width, self.traits)
            for rank in {0, pp - 1}
        )

    def largest_token_budget(self, name: Role, slack: float = 1.0) -> int:
        """On an accelerator. Half of the room is left to a KV cache."""
        room = (slack * self.room - self._returning_bytes(name, name.is_trained)) / (2 if self.sampled else 1)
        cp = self.pool.roles[name].parallel.cp
        choices = range(_BUDGET_STEP * cp, _MOST_TOKENS * cp + 1, _BUDGET_STEP * cp)
        fitting = bisect_right(choices, room, key=lambda tokens: self._pass_bytes(name, tokens))
        return choices[max(fitting - 1, 0)]

    def token_budget(self, name: Role) -> int:
        """Of a micro-batch, over all TP and CP ranks."""
        role = self.pool.roles[name]
        if role.max_tokens_per_micro_batch != "auto":
            return role.max_tokens_per_micro_batch
        if self.traits.is_host:
            return self.settled.get(name) or cpu_token_budget(role, self.sizes[name].shape)
        if name not in self.settled:
            self.settled[name] = self.largest_token_budget(name)
        return self.settled[name]

    @property
    def _sampler(self) -> tuple[Role, RoleConfig]:
        assert self.sampled
        return self.sampled, self.pool.roles[self.sampled]

    @property
    def bytes_per_token(self) -> int:
        name, role = self._sampler
        return pass_memory.cache_bytes_per_token(self.sizes[name].shape, role.parallel, self.width)

    @property
    def prefill_tokens(self) -> int:
        name, role = self._sampler
        return max(self.token_budget(name) // role.parallel.cp, 1)

    @property
    def groups_per_replica(self) -> int:
        parallel = self._sampler[1].parallel
        return math.ceil(self.recipe.rollout.prompts_per_step / (self.pool.devices // (parallel.tp * parallel.pp)))

    @property
    def sequences(self) -> int:
        """The most that a replica decodes at a time."""
        rollout = self.recipe.rollout
        most = rollout.sequences_at_a_time(self.traits)
        launched = self.groups_per_replica * rollout.samples_per_prompt * (rollout.max_staleness + 1)
        return most if self.recipe.eval_sets else min(most, launched)

    @property
    def sampling_bytes(self) -> int:
        """Beside the cache: a prefill with the keys that it gathers, and the temporaries of a decoding pass."""
        name, role = self._sampler
        shape, held = self.sizes[name].shape, self.sequences * self.longest
        computed = min(self.prefill_tokens, held)
        context = min(max(PREFILL_CONTEXT_FACTOR * self.prefill_tokens, self.longest), held)
        prefill = pass_memory.prefill_bytes(shape, role, computed, context, self.width)
        has_top_p = min(self.recipe.rollout.top_p, self.recipe.eval.top_p) < 1
        logits = (_BYTES_A_LOGIT_WITH_TOP_P if has_top_p else _BYTES_A_LOGIT) * shape.vocab_size
        value_size = shape.latent.kv_rank if shape.latent else shape.head_size
        partial_results = (
            0 if self.traits.is_host else 4 * _ATTENTION_PARTS * shape.heads // role.parallel.tp * value_size
        )
        return prefill + self.sequences * (logits + partial_results)

    @property
    def _wanted_tokens(self) -> int:
        """With so many, nothing is ever preempted, and every conversation of a step keeps its earlier turns."""
        rollout, sequences = self.recipe.rollout, self.sequences
        if rollout.environment.name:
            sequences = max(sequences, self.groups_per_replica * rollout.samples_per_prompt)
        return sequences * (self.longest + _PAGE_SLACK)

    @property
    def tokens_alone(self) -> int:
        """What the cache can hold if it is freed after sampling."""
        name, role = self._sampler
        room = self.room - self._returning_bytes(name, training=False) - self.sampling_bytes
        if role.backend == "fsdp2":  # it samples from whole weights
            room -= self.sizes[name].state(role, 1, 0, self.width, trained=False).weights
        return max(room // (2 if self.traits.is_host else 1), 0) // self.bytes_per_token

    @property
    def can_capture(self) -> bool:
        """Whether the layout lets a decoding pass be a graph."""
        role = self._sampler[1]
        is_local = role.parallel.pp == role.parallel.ep == 1 and role.backend == "megatron"
        return is_local and not (self.traits.is_host or self.recipe.rollout.eager)

    @property
    def longest_beside_cache(self) -> int:
        """The longest sample that can be trained while the cache stays allocated."""
        usual = _USUAL_PROMPT_TOKENS + (self.recipe.rollout.max_new_tokens or 0)
        return min(usual, self.longest) if self.is_unbounded else self.longest

    @property
    def tokens_beside_training(self) -> int:
        """What the cache can hold if it stays allocated. Only graphs gain from that, if the weights stay too."""
        own = self._sampler[1]
        if not self.can_capture or own.offload.parameters:
            return 0
        needs = [
            self._returning_bytes(name, name.is_trained)
            + self._pass_bytes(name, max(self.token_budget(name), self.longest_beside_cache))
            for name, role in self.pool.roles.items()
            if name is not Role.SAMPLER and role.parallel.process_key == own.parallel.process_key
        ]
        return max(self.room - max(needs, default=0) - self.sampling_bytes, 0) // self.bytes_per_token

    @property
    def cache_tokens(self) -> int:
        if self.recipe.rollout.kv_cache_tokens != "auto":
            return self.recipe.rollout.kv_cache_tokens
        most, beside = min(self._wanted_tokens, self.tokens_alone), self.tokens_beside_training
        is_enough = beside >= min(most, max(_LEAST_KEPT_SHARE * self.tokens_alone, self.longest))
        return max(min(most, beside) if is_enough else most, _PAGE_SLACK)
