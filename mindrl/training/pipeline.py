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
    """A communicator that takes each message's shape from a list.

    Megatron's own sends the shape ahead of the message, and waits for the device in order to read it.
    """

    def __init__(self, config: GPTConfig, shapes: Sequence[Shape]) -> None:
        group = parallel_state.get_pipeline_model_parallel_group()
        super().__init__(group, config)
        chunks = config.virtual_pipeline_model_parallel_size or 1
        stages = group.size()
        # The model's first stage receives no activations, and its last no gradients.
        is_first, is_last = group.rank() == 0, group.rank() == stages - 1
        self.activations = _arrivals(shapes, stages, chunks - 1 if is_first else chunks)
        self.gradients = _arrivals(shapes, stages, chunks - 1 if is_last else chunks)

    def _communicate_shapes(
        self, tensor_send_next: Any, tensor_send_prev: Any, recv_prev: bool, recv_next: bool
    ) -> tuple[Shape, Shape]:
        activation_shape = next(self.activations) if recv_prev else []
        gradient_shape = next(self.gradients) if recv_next else []
        return activation_shape, gradient_shape


def pipeline_options(config: GPTConfig, stream_lengths: Sequence[int]) -> dict[str, Any]:
    """Further arguments of Megatron's schedule, so that it sends no shapes. Without PP there are none.

    `stream_lengths` has each micro-batch's tokens over all TP and CP ranks.
    """
    if config.pipeline_model_parallel_size == 1:
        return {}
    parts = config.context_parallel_size
    if config.sequence_parallel:
        parts *= config.tensor_model_parallel_size
    shapes = [[length // parts, 1, config.hidden_size] for length in stream_lengths]
    return {
        "p2p_communicator": _KnownShapes(config, shapes),
        "pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
    }
