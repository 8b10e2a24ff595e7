"""Messages between pipeline stages, whose shapes every stage knows beforehand."""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core import parallel_state
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection

from mindrl.models.config import GPTConfig

Shape = list[int]


def _arrivals(shapes: Sequence[Shape], round_size: int, chunks: int) -> Iterator[Shape]:
    """The interleaved schedule takes a round of micro-batches through each of a rank's chunks in turn."""
    for start in range(0, len(shapes), round_size):
        for _ in range(chunks):
            yield from shapes[start : start + round_size]


class _KnownShapes(P2PCommunicator):
    """Megatron sends each message's shape ahead of it, and waits for the device in order to read it."""

    def __init__(self, config: GPTConfig, shapes: Sequence[Shape]) -> None:
        group = parallel_state.get_pipeline_model_parallel_group()
        super().__init__(group, config)
        chunks, round_size = config.virtual_pipeline_model_parallel_size or 1, group.size()
        # The model's first stage receives no activations, and its last no gradients.
        self.activations = _arrivals(shapes, round_size, chunks - (group.rank() == 0))
        self.gradients = _arrivals(shapes, round_size, chunks - (group.rank() == group.size() - 1))

    def _communicate_shapes(
        self, tensor_send_next: Any, tensor_send_prev: Any, recv_prev: bool, recv_next: bool
    ) -> tuple[Shape, Shape]:
        return next(self.activations) if recv_prev else [], next(self.gradients) if recv_next else []


def pipeline_options(config: GPTConfig, stream_lengths: Sequence[int]) -> dict[str, Any]:
    """Arguments of Megatron's schedule, for micro-batches of these many tokens over all TP and CP ranks."""
    if config.pipeline_model_parallel_size == 1:
        return {}
    parts = config.context_parallel_size * (config.tensor_model_parallel_size if config.sequence_parallel else 1)
    shapes = [[length // parts, 1, config.hidden_size] for length in stream_lengths]
    return {
        "p2p_communicator": _KnownShapes(config, shapes),
        "pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
    }
