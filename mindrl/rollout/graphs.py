"""A decoding pass as a graph, which an accelerator replays without the host's work for each operator."""

from collections.abc import Callable

import torch
from torch import Tensor

from mindrl.rollout.decode_stream import DecodeBatch
from patches import Device


def rounded_up(size: int) -> int:
    """To 1, 2, 3, 4, 6, 8, 12, 16 and so on, so that a graph serves many passes."""
    unit = 1 << max(size.bit_length() - 2, 0)
    return -(-size // unit) * unit


class Graph:
    """Of the latest shape. A graph is trusted once it has given what the plain pass gave."""

    def __init__(self, device: Device, run: Callable[[DecodeBatch], Tensor]) -> None:
        self.device, self.run = device, run
        self.captured: tuple[DecodeBatch, Callable[[], Tensor]] | None = None

    def logits(self, batch: DecodeBatch) -> Tensor:
        if self.captured and self.captured[0].shape == batch.shape:
            if self.captured[0] is not batch:
                self.captured[0].take_over(batch)
            return self.captured[1]()
        self.captured, expected = None, self.run(batch)  # which also allocates the cache and compiles the kernels
        if not self.device.can_capture:
            return expected
        try:
            replay = self.device.capture(lambda: self.run(batch))
            if not torch.allclose(replay(), expected, rtol=1e-2, atol=1e-2, equal_nan=True):
                raise RuntimeError("it gives other logits")
        except RuntimeError as error:
            self.device.can_capture = False
            self.device.say_once(f"decoding goes on without a graph, which is slower: {str(error).splitlines()[0]}")
            return self.run(batch)  # the replay may have spoilt this pass's keys
        self.captured = batch, replay
        return expected
