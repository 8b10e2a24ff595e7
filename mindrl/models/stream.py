"""The input of a forward pass. Megatron hands it to every attention layer as `packed_seq_params`."""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from mindrl.data.packing import Packed
from mindrl.models.config import GPTConfig
from mindrl.models.rope import Rotation, softmax_scale
from patches import SegmentTree


class Stream(PackedSeqParams, ABC):
    """This rank's tokens, and how they attend. Queries, keys and values are [tokens, heads, size]."""

    qkv_format = "thd"
    # [tokens, layers, k]: the experts that the routers must choose, or -1 where they are free.
    routes: Tensor | None = None

    def __init__(self, config: GPTConfig, tokens: Tensor, positions: Tensor) -> None:
        self.device, self.scale = config.device, softmax_scale(config.shape)
        self.tokens, self.positions, self._config = tokens, positions, config

    @cached_property
    def rotate(self) -> Rotation:
        return Rotation(self._config.shape, self.positions, self._config.params_dtype, self.device)

    def to_device(self, array: np.ndarray) -> Tensor:
        return self.device.upload(array)

    @abstractmethod
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


# A layer's keys and values, each [pages, page size, key heads, size].
LayerCache = tuple[Tensor, Tensor]


class CacheStream(Stream):
    """Tokens of sampling. Each is written to its slot of the KV cache, and attends to what its sequence has there."""

    # Decoding reads the pages where they are. A prefill gathers them first, and so has a `context`.
    is_decoding: bool
    slots: Tensor

    @abstractmethod
    def layer_cache(self, layer: int, key: Tensor, value: Tensor) -> LayerCache:
        """For keys and values of these shapes."""

    @abstractmethod
    def attend_to_cache(self, cache: LayerCache, query: Tensor, latent_query: Tensor | None = None) -> Tensor:
        """As `Device.paged_attention`, once the stream's own tokens have been stored."""

    def context(self, cache: LayerCache) -> tuple[Tensor, Tensor]:
        """The keys and values that a prefill attends to, its own among them, each once."""
        raise TypeError("a decoding pass has no context")

    def attend_to_context(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        raise TypeError("a decoding pass has no context")

    def store(self, layer: int, key: Tensor, value: Tensor) -> LayerCache:
        cache = self.layer_cache(layer, key, value)
        self.device.write_cache(key, value, *cache, self.slots)
        return cache

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self.attend_to_cache(self.store(layer, key, value), query)


def length_multiple(config: GPTConfig, context_parallel: bool) -> int:
    split_by_tp = config.tensor_model_parallel_size if config.sequence_parallel else 1
    return split_by_tp * (config.context_parallel_size if context_parallel else 1)


class TreeStream(Stream):
    """A prefix tree. Under context parallelism each rank holds one stretch of it, `span`."""

    def __init__(self, config: GPTConfig, packed: Packed, context_parallel: bool = True) -> None:
        self.cp = config.context_parallel_size if context_parallel else 1
        size, rank = len(packed.tokens) // self.cp, parallel_state.get_context_parallel_rank() % self.cp
        self.span = slice(rank * size, (rank + 1) * size)
        own = packed.tokens[self.span], packed.positions[self.span]
        super().__init__(config, *map(config.device.upload, own))
        self.attended_pairs, self.root_count = int(own[1].sum()) + size, int((own[1] == 0).sum())
        self.tree = SegmentTree(packed.subtree_stops, self.device.torch_device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.cp == 1:
            return self.device.tree_attention(query, key, value, self.tree, self.scale)
        # Trade this rank's tokens of all heads for all tokens of some heads: equal work whatever the tree.
        heads, kv_heads = query.shape[1], key.shape[1]
        if kv_heads % self.cp:
            fewest = self.cp // kv_heads if self.cp % kv_heads == 0 and heads % self.cp == 0 else heads // kv_heads
            key, value = key.repeat_interleave(fewest, 1), value.repeat_interleave(fewest, 1)
        query, key, value = (self._all_tokens(tensor) for tensor in (query, key, value))
        output = self.device.tree_attention(query, key, value, self.tree, self.scale)
        output = tensor_parallel.all_to_all(parallel_state.get_context_parallel_group(), output)
        return output.unflatten(0, (self.cp, -1)).transpose(0, 1).flatten(1, 2)[:, :heads]

    def _all_tokens(self, tensor: Tensor) -> Tensor:
        by_rank = F.pad(tensor, (0, 0, 0, -tensor.shape[1] % self.cp)).unflatten(1, (self.cp, -1))
        return tensor_parallel.all_to_all(
            parallel_state.get_context_parallel_group(), by_rank.transpose(0, 1).flatten(0, 1)
        )
