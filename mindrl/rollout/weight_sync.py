"""Weights from the actor's layout to a sampler's, a layer at a time, as blocks of Hugging Face tensors."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from checkpoint_convert.regions import Region
from checkpoint_convert.shards import Shard
from checkpoint_convert.source import Piece, Source
from mindrl.models.network import Network

# (name, region, type, bytes). Arrays cross Ray's object store without a copy; tensors would be pickled.
Bucket = list[tuple[str, Region, torch.dtype, np.ndarray]]


def _in_layer(network: Network, layer: int | None) -> Iterator[tuple[Shard, Tensor]]:
    """With no layer, the embedding, final norm and head."""
    return ((shard, tensor.detach()) for shard, tensor in network.all_tensors() if shard.layer == layer)


def export_bucket(network: Network, layer: int | None) -> Bucket:
    bucket = []
    for shard, tensor in _in_layer(network, layer):
        for block in shard.blocks:
            copy = shard.view(tensor, block).to("cpu", memory_format=torch.contiguous_format, copy=True)
            bucket.append((block.name, block.region, copy.dtype, copy.view(-1).view(torch.uint8).numpy()))
    return bucket


def _as_tensor(data: np.ndarray, dtype: torch.dtype, region: Region) -> Tensor:
    return torch.tensor(data).view(dtype).view(*map(len, region))


def import_bucket(network: Network, layer: int | None, buckets: Sequence[Bucket]) -> None:
    source = Source(Path("the actor"), network.model, "live weights")
    for name, region, dtype, data in (entry for bucket in buckets for entry in bucket):
        source.add(name, Piece(region, dtype, partial(_as_tensor, data, dtype, region)))
    for shard, tensor in _in_layer(network, layer):
        source.fill(tensor, shard)
    network.on_progress()
