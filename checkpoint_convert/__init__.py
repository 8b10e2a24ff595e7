"""Model families, and conversion between Hugging Face and Megatron-Core checkpoints.

Importing this package does not import torch.
"""

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.layout import Layout

__all__ = ["CheckpointError", "Layout"]
