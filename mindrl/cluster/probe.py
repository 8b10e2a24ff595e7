"""A checkpoint's logits from the Megatron model, in this process."""

from contextlib import closing

import torch
from torch import Tensor

from checkpoint_convert.source import Source
from mindrl.cluster.worker import Worker
from mindrl.config.schema import Parallel, RoleConfig
from mindrl.data.packing import pack
from mindrl.models.network import Network
from mindrl.models.stream import TreeStream
from patches import get_device


def checkpoint_logits(source: Source, tokens: Tensor) -> Tensor:
    """Run the [tokens] ids of one sequence through a checkpoint, in float32 on CPU.

    Returns [tokens, vocabulary] logits, or [tokens, 1] values if the model has a scalar head.
    """
    with closing(Worker()) as worker:
        worker.join(rank=0, size=1, rendezvous=None, device=get_device("cpu"), index=0, parallel=Parallel())
        network = Network(source.model, RoleConfig(), torch.float32, worker.device, lambda: None)
        network.load(source)
        network.set_training(False)
        model, shape = network.chunks[0], source.model.shape
        with torch.no_grad():
            hidden = model(TreeStream(network.config, pack([tokens.numpy()])))[:, 0]
            if shape.scalar_head:
                return model.rm_head(hidden)
            return hidden @ model.head_weight[: shape.vocab_size].T
