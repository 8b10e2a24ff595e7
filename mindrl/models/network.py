"""A rank's share of a model: its pipeline stages, and the weight map onto them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from checkpoint_convert.dialect import Dialect
from checkpoint_convert.layout import Rank
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.shards import Shard, stage_shards
from checkpoint_convert.source import Source
from checkpoint_convert.weights import Split
from mindrl.config.schema import RoleConfig
from mindrl.data.packing import Packed, pack
from mindrl.models import inference
from mindrl.models.config import gpt_config
from mindrl.models.gpt import PackedGPT
from mindrl.models.linear import DeviceLayer
from mindrl.models.logprobs import Head, logprobs_and_entropy
from mindrl.models.stream import CacheStream, length_multiple
from mindrl.planning.flops import Work
from patches import Device
from patches.operators.reference import gather_rows

_HEAD_PART = 8192


class Network:
    # Whether it takes a prefix tree, and a KV cache. Not every model of transformers does.
    packs = True

    def __init__(
        self, model: ModelConfig, role: RoleConfig, dtype: torch.dtype, device: Device, on_progress: Callable[[], None]
    ) -> None:
        self.model, self.layout, self.device, self.on_progress = model, role.parallel.layout, device, on_progress
        self.config = gpt_config(model.shape, role, dtype, device)
        self.rank = Rank(
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_pipeline_model_parallel_rank(),
            parallel_state.get_expert_model_parallel_rank(),
        )
        self.chunks = [PackedGPT(self.config, self.layout, chunk) for chunk in range(self.layout.vpp)]
        # What this rank has computed of late. Only one rank of a replica counts.
        self.work = Work()
        self._prepacked_head: list[Callable[[Tensor], Tensor]] = []
        self.tensors: list[list[tuple[Shard, Tensor]]] = []
        for index, chunk in enumerate(self.chunks):
            state = {name: item for name, item in chunk.state_dict(keep_vars=True).items() if torch.is_tensor(item)}
            shards = stage_shards(model, self.layout, self.rank, index, Dialect())
            assert {name: item.shape for name, item in state.items()} == {s.name: s.shape for s in shards}
            self.tensors.append([(shard, state[shard.name]) for shard in shards])
            for layer in chunk.decoder.layers:
                layer.register_forward_hook(lambda *unused: on_progress())
        for shard, tensor in self.all_tensors():
            # Megatron sets these while it initialises weights, which we skip. Experts must be reduced over their
            # own group even at ep=1, since TP ranks see different tokens unless etp equals tp.
            vars(tensor).update(tensor_model_parallel=shard.weight.split is not Split.NONE)
            vars(tensor).update(allreduce=not shard.weight.per_expert)

    def all_tensors(self) -> Iterator[tuple[Shard, Tensor]]:
        return (pair for chunk in self.tensors for pair in chunk)

    def load(self, source: Source) -> None:
        for shard, tensor in self.all_tensors():
            if shard.name.startswith("rm_head.") and not source.model.shape.scalar_head:
                tensor.detach().zero_()  # a critic's new head
            else:
                source.fill(tensor, shard)
            self.on_progress()

    def narrow(self) -> None:
        """For a model that only scores. Matrices that came as bfloat16 are kept so, and widened as they are used."""
        chunk = self.chunks[0]
        if self.config.params_dtype == torch.float32 and self.layout.tp == self.layout.pp == 1:
            layers = [one for one in chunk.decoder.modules() if isinstance(one, DeviceLayer)]
            for weight in (layer.weight for layer in (*layers, chunk.embedding.word_embeddings)):
                if all(torch.equal(part, part.bfloat16().float()) for part in weight.split(_HEAD_PART)):
                    weight.data = weight.bfloat16()

    def set_training(self, training: bool) -> None:
        for chunk in self.chunks:
            if chunk.training != training:
                chunk.train(training)

    def head(self, temperature: float) -> Head:
        size = len(self.chunks[-1].head_weight)
        token_ids = range(self.model.shape.vocab_size)[self.rank.tp * size : (self.rank.tp + 1) * size]
        tile = self.device.traits.logit_tile
        group = parallel_state.get_tensor_model_parallel_group()
        # A weight that is this stage's embedding too is signalled for by that.
        is_embedding = self.model.shape.tied and self.chunks[-1].pre_process
        return Head(
            self.device, temperature, token_ids, tile, group, self.config.overlap_grad_reduce and not is_embedding
        )

    def pack(self, sequences: list[np.ndarray], context_parallel: bool = True) -> Packed:
        return pack(sequences, length_multiple(self.config, context_parallel))

    def outputs(
        self, hidden: Tensor, rows: Tensor, row_of: Tensor, targets: Tensor, temperature: float
    ) -> dict[str, Tensor]:
        """For each target, which follows the token `rows[row_of]`."""
        model = self.chunks[-1]
        selected = model.select(hidden, rows)
        if self.model.shape.scalar_head:
            return {"values": model.rm_head(selected.float())[:, 0].index_select(0, row_of)}
        pair = logprobs_and_entropy(selected, model.head_weight, row_of, targets, self.head(temperature))
        return dict(zip(("logprobs", "entropy"), pair, strict=True))

    @contextmanager
    def prepacked(self) -> Iterator[None]:
        """Multiply by copies of the weights, where the device is faster with them. The weights must not change."""
        last = self.chunks[-1]
        layers = [one for chunk in self.chunks for one in chunk.decoder.modules() if isinstance(one, DeviceLayer)]
        for layer in layers:
            layer.prepacked = self.device.packed_linear(layer.weight)
        parts = last.head_weight.split(_HEAD_PART) if last.post_process else ()
        self._prepacked_head = [one for part in parts if (one := self.device.packed_linear(part, wide=True))]
        try:
            yield
        finally:
            self._prepacked_head = []
            for layer in layers:
                layer.prepacked = None

    def _own_logits(self, hidden: Tensor) -> Tensor:
        weight = self.chunks[-1].head_weight
        if self._prepacked_head:
            return torch.cat([multiply(hidden.float()) for multiply in self._prepacked_head], 1)
        if weight.dtype == torch.float32 or "wide_linear" in self.device.kernels:
            return self.device.wide_linear(hidden, weight)
        # In parts, so that a half-precision head is never widened whole.
        return torch.cat([self.device.wide_linear(hidden, part) for part in weight.split(2 * _HEAD_PART)], 1)

    @torch.no_grad()
    def logits(self, stream: CacheStream, rows: Tensor | None) -> Tensor | None:
        """A pass of sampling. The last stage returns the fp32 logits of `rows`, or of all tokens; the others None."""
        self.set_training(False)
        config, group = self.config, parallel_state.get_pipeline_model_parallel_group()
        for chunk in self.chunks:
            if chunk.pre_process:
                hidden = inference.embed(chunk, stream.tokens)
            else:
                hidden = stream.tokens.new_empty((len(stream.tokens), config.hidden_size), dtype=config.params_dtype)
                dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank(), group)
            hidden = inference.run_layers(chunk, hidden, stream, self.on_progress)
            if not chunk.post_process:
                dist.send(hidden, parallel_state.get_pipeline_model_parallel_next_rank(), group)
        if not chunk.post_process:
            return None
        logits = self._own_logits(hidden if rows is None else hidden.index_select(0, rows))
        if self.layout.tp > 1:
            shards = gather_rows(logits, parallel_state.get_tensor_model_parallel_group())
            logits = torch.cat(shards.chunk(self.layout.tp), 1)
        return logits[:, : config.shape.vocab_size]
