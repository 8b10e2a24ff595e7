"""A rank's files in a checkpoint. Each optimizer state is stored as the weights are, so it loads under any layout."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from checkpoint_convert.destination import flush_to_disk
from checkpoint_convert.dialect import Dialect
from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.formats.megatron_arguments import megatron_arguments
from checkpoint_convert.formats.megatron_folder import iteration_name
from checkpoint_convert.formats.mp_rank_writer import rank_folder_name, write_rank_file
from checkpoint_convert.shards import Shard
from checkpoint_convert.source import Source
from mindrl.models.network import Network
from mindrl.training.optimizer import Optimizer


def holds_first_copy(network: Network) -> bool:
    """Whether this is one of the ranks that, between them, hold each `mp_rank` file once."""
    layout = network.layout
    rank_in_stage = dist.get_rank() % (dist.get_world_size() // layout.pp)
    files_per_stage = len(layout.ranks()) // layout.pp
    return rank_in_stage < files_per_stage


def _states(network: Network) -> list[str]:
    kinds = ["exp_avg", "exp_avg_sq"]
    if network.config.params_dtype != torch.float32:
        kinds.append("master")
    return kinds


def whole_state(optimizer: Optimizer, kind: str, shard: Shard, tensor: Tensor) -> Tensor:
    """The fp32 `exp_avg`, `exp_avg_sq` or `master` of one of this rank's tensors. It is flat if the tensor trains.

    Under the distributed optimizer it is all-reduced from the data parallel ranks' shares, so all of them must call it.
    A frozen tensor is its own master, and has zeros for moments.
    """
    if not tensor.requires_grad:
        return tensor.float() if kind == "master" else torch.zeros_like(tensor, dtype=torch.float32)
    whole = torch.zeros(tensor.numel(), device=tensor.device)
    with optimizer.state(tensor, kind) as held:
        if held:
            span, state = held
            whole[span] = state
    if optimizer.sharded and shard.weight.per_expert:
        dist.all_reduce(whole, group=parallel_state.get_expert_data_parallel_group())
    elif optimizer.sharded:
        dist.all_reduce(whole, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    return whole


def _write(network: Network, folder: Path, step: int, make: Callable[[Shard, Tensor], Tensor], as_fp32: bool) -> None:
    """Write an `mp_rank` file that holds `make(shard, tensor)` for each tensor, one tensor at a time."""

    def made(shard: Shard, tensor: Tensor) -> Tensor:
        network.on_progress()
        # Always a copy: a storage that numpy has seen can no longer be offloaded.
        return make(shard, tensor).detach().to("cpu", copy=True)

    chunks = [
        {
            shard.name: PlannedTensor(
                shard.shape, torch.float32 if as_fp32 else tensor.dtype, partial(made, shard, tensor)
            )
            for shard, tensor in chunk
        }
        for chunk in network.tensors
    ]
    if holds_first_copy(network):
        path = folder / iteration_name(step) / rank_folder_name(network.layout, network.rank)
        write_rank_file(path, chunks, megatron_arguments(network.model.shape, network.layout, Dialect()), step)
        flush_to_disk(path)
    else:
        for chunk in chunks:
            for planned in chunk.values():
                planned.make()  # its share of a sharded state is needed


def save_rank(network: Network, optimizer: Optimizer, folder: Path, step: int) -> None:
    """Write the weights under `folder`, and each kind of optimizer state under `folder`/optimizer.

    All ranks call it together, though only the first copy of each shard is written.
    """
    _write(network, folder, step, lambda shard, tensor: tensor, as_fp32=False)
    with optimizer.masters.resident():
        for kind in _states(network):
            _write(network, folder / "optimizer" / kind, step, partial(whole_state, optimizer, kind), as_fp32=True)


def load_optimizer_state(
    network: Network, optimizer: Optimizer, folder: Path, step: int, saved_dtype: torch.dtype, own_files_only: bool
) -> None:
    """Fill this rank's share of the optimizer's state from a checkpoint of any layout.

    `saved_dtype` is that of the run that saved it. If this run's differs, the weights are made anew from fp32. With
    `own_files_only`, this node may hold only its own ranks' files.
    """

    def opened(kind: str) -> Source:
        # A float32 run's weights are its master weights.
        holder = folder if kind == "master" and saved_dtype == torch.float32 else folder / "optimizer" / kind
        node_layout = network.layout if own_files_only else None
        return open_checkpoint(holder / iteration_name(step), network.model, node_layout=node_layout)

    if saved_dtype not in (network.config.params_dtype, torch.float32):
        network.load(opened("master"))
    with optimizer.masters.resident(changing=True):
        for kind in _states(network):
            source = opened(kind)
            for shard, tensor in network.all_tensors():
                with optimizer.state(tensor, kind, changing=True) as held:
                    if held:
                        span, state = held
                        whole = torch.empty(shard.shape)
                        source.fill(whole, shard)
                        state.copy_(whole.view(-1)[span])
                network.on_progress()
