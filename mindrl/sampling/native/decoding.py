"""A decoding pass, from token to token, over tensors that never move."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindrl.sampling.native.drawing import Drawer, Draws
from mindrl.sampling.native.filters import Filters
from mindrl.sampling.native.kv_cache import KVCache
from mindrl.sampling.native.streams import DecodeStream
from patches.operators.paged_batch import PagedBatch, PagedRows
from patches.operators.transfer import upload_into

# How many of a row's logits are compared between a CUDA graph and the eager pass.
_COMPARED_LOGITS = 64


class DecodeInputs(NamedTuple):
    """What changes from one launch of decoding passes to the next. A column is a sample, and a row a sequence."""

    rows: PagedRows
    # [rows], on the device: the input tokens of the first pass.
    tokens: Tensor
    draws: Draws
    # [columns]: each column's row, where some row has several samples.
    sample_rows: np.ndarray | None = None


class DecodeShape(NamedTuple):
    """All that a pass's kernel launches depend on, and so the key of its CUDA graph."""

    rows: int
    columns: int
    passes: int
    table_width: int
    filters: Filters


class DecodePass:
    """The static buffers of one `DecodeShape`, and the forward pass over them that a CUDA graph captures.

    Each `run` draws a token for every row, and leaves it as the next one's input. After n runs, `drawn[-n:]` holds
    their results as [passes, (token, log-prob), columns].
    """

    def __init__(self, network: Any, cache: KVCache, drawer: Drawer, shape: DecodeShape) -> None:
        self.network, self.cache, self.drawer, self.shape = network, cache, drawer, shape
        place = network.device.torch_device
        self.batch = PagedBatch(shape.rows, shape.passes, shape.table_width, cache.page_size, place)
        self.tokens = torch.empty(shape.rows, dtype=torch.int64, device=place)
        self.settings = torch.empty(4, shape.columns, dtype=torch.float32, device=place)
        # Queues, by pass: a run takes the first uniform numbers, and adds its tokens and log-probs at the end.
        self.uniforms = torch.empty(shape.passes, shape.columns, dtype=torch.float32, device=place)
        self.drawn = torch.zeros(shape.passes, 2, shape.columns, dtype=torch.float32, device=place)

    def load(self, inputs: DecodeInputs) -> None:
        """Copy a launch's inputs into the static buffers, without waiting for the device."""
        self.batch.load(inputs.rows)
        self.tokens.copy_(inputs.tokens)
        upload_into(self.settings, inputs.draws.settings)
        upload_into(self.uniforms, inputs.draws.uniforms)
        self.sample_rows = None if inputs.sample_rows is None else self.network.device.upload(inputs.sample_rows)

    def run(self) -> Tensor | None:
        """Make one pass. The last pipeline stage returns [columns, the first few] logits, and the others None."""
        logits = self.network.logits(DecodeStream(self.network.config, self.cache, self.tokens, self.batch), None)
        if logits is not None and self.sample_rows is not None:
            logits = logits.index_select(0, self.sample_rows)
        drawn = self.drawer(logits, self.uniforms[0], self.settings, self.shape.filters)
        self.drawn.copy_(torch.cat([self.drawn[1:], drawn[None]]))
        if self.shape.passes > 1:
            self.tokens.copy_(drawn[0])
            self.uniforms[:-1] = self.uniforms[1:].clone()
            self.batch.shift()
        return None if logits is None else logits[:, :_COMPARED_LOGITS].clone()
