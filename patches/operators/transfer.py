"""Copies to a device that do not wait for it."""

import numpy as np
import torch
from torch import Tensor

_HOST = torch.device("cpu")


def _staged(array: np.ndarray, device: torch.device) -> Tensor:
    # A copy from pageable memory waits for all queued work. torch keeps a pinned block alive until its copy is done.
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor if device == _HOST else tensor.pin_memory()


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy of `array` on the device, made through pinned memory with no host sync."""
    return _staged(array, device).to(device, non_blocking=True)


def upload_into(target: Tensor, array: np.ndarray) -> None:
    """Overwrite `target` with `array`. It keeps its address, as a CUDA graph's inputs must."""
    target.copy_(_staged(array, target.device), non_blocking=True)


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on the device, uploaded if it is on the host, as Megatron's `tokens_per_expert` is."""
    return tensor if tensor.device == device else upload(tensor.numpy(), device)
