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
    with closing(Worker()) as worker:
        worker.join(0, 1, None, get_device("cpu"), 0, Parallel())
        network = Network(source.model, RoleConfig(), torch.float32, worker.device, lambda: None)
        network.load(source)
        network.set_training(False)
        model, shape = network.chunks[0], source.model.shape
        with torch.no_grad():
            hidden = model(TreeStream(network.config, pack([tokens.numpy()])))[:, 0]
            return model.rm_head(hidden) if shape.scalar_head else hidden @ model.head_weight[: shape.vocab_size].T
