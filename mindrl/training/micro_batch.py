"""Samples as a stream for the model, and the model's outputs as arrays of the samples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from mindrl.data.packing import pack
from mindrl.data.sample import Sample
from mindrl.models.logprobs import logprobs_and_entropy
from mindrl.models.network import Network
from mindrl.models.stream import TreeStream, length_multiple
from mindrl.planning.flops import Work
from mindrl.training.spec import Outputs


def _joined(arrays: Sequence[np.ndarray], dtype: type) -> np.ndarray:
    return np.concatenate([np.zeros(0, dtype), *arrays]).astype(dtype)


class MicroBatch:
    def __init__(self, samples: Sequence[Sample], network: Network, replays_routes: bool = False) -> None:
        self.samples, self.network, self.replays_routes = samples, network, replays_routes
        self.counts = [sample.live_count for sample in samples]
        # The last token is only ever a target.
        inputs = [np.concatenate([sample.prompt_ids, sample.response_ids])[:-1] for sample in samples]
        self.packed = pack(inputs, length_multiple(network.config, context_parallel=True))

    def stream(self) -> TreeStream:
        stream = TreeStream(self.network.config, self.packed)
        if self.replays_routes and self.samples:
            stream.routes = stream.to_device(self._routes(stream.span))
        return stream

    def _routes(self, span: slice) -> np.ndarray:
        """Of the tokens that this rank routes; -1 for padding. A shared prefix follows its first sample."""
        assert self.samples[0].routes is not None
        routes = np.full((len(self.packed.tokens), *self.samples[0].routes.shape[1:]), -1, np.int16)
        for sample, path in reversed(list(zip(self.samples, self.packed.paths, strict=True))):
            routes[path] = sample.routes
        parts = self.network.layout.tp if self.network.config.sequence_parallel else 1
        return np.split(routes[span], parts)[self.network.rank.tp % parts]

    def outputs(self, hidden: Tensor, stream: TreeStream, temperature: float) -> dict[str, Tensor]:
        """The head's outputs at every live token. Each CP rank gets them all, and backpropagates its own."""
        pairs = zip(self.samples, self.packed.paths, strict=True)
        positions = _joined([sample.live(path[len(sample.prompt_ids) - 1 :]) for sample, path in pairs], np.int64)
        targets = _joined([sample.live(sample.response_ids) for sample in self.samples], np.int64)
        own = np.flatnonzero((positions >= stream.span.start) & (positions < stream.span.stop))
        rows, row_of = map(stream.to_device, np.unique(positions[own] - stream.span.start, return_inverse=True))

        model = self.network.chunks[-1]
        selected = model.select(hidden, rows)
        if self.network.rank.tp == 0:
            work = Work(len(stream.tokens), stream.attended_pairs, len(rows))
            self.network.work = self.network.work.plus(work, times=3 if torch.is_grad_enabled() else 1)
        if model.config.shape.scalar_head:
            outputs = {"values": model.rm_head(selected.float())[:, 0].index_select(0, row_of)}
        else:
            head = self.network.head(temperature)
            results = logprobs_and_entropy(selected, model.head_weight, row_of, stream.to_device(targets[own]), head)
            outputs = dict(zip(("logprobs", "entropy"), results, strict=True))
        if stream.cp == 1:
            return outputs
        group, index = parallel_state.get_context_parallel_group(), stream.to_device(own)
        return {
            name: tensor_parallel.reduce_from_tensor_model_parallel_region(
                part.new_zeros(len(positions)).index_copy(0, index, part), group
            )
            for name, part in outputs.items()
        }

    def columns(self, names: Sequence[str], stream: TreeStream) -> dict[str, Tensor]:
        columns = {"samples": np.repeat(np.arange(len(self.counts)), self.counts)}
        for name in names:
            pairs = zip(self.samples, self.counts, strict=True)
            columns[name] = _joined(
                [np.broadcast_to(sample.columns[name], count) for sample, count in pairs], np.float32
            )
        return {name: stream.to_device(column) for name, column in columns.items()}

    def by_sample(self, outputs: Mapping[str, Tensor]) -> list[Outputs]:
        parts = {name: torch.split(output.detach().cpu(), self.counts) for name, output in outputs.items()}
        return [{name: split[index].numpy() for name, split in parts.items()} for index in range(len(self.samples))]
