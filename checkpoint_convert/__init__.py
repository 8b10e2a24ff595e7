"""Model families, and conversion between Hugging Face and Megatron-Core checkpoints.

Importing this package does not import torch.
"""

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.family import Family, decoder_shape
from checkpoint_convert.layout import Layout
from checkpoint_convert.shape import ModelShape
from checkpoint_convert.weights import Part, Split, Weight, standard_layer

__all__ = [
    "CheckpointError",
    "Family",
    "Layout",
    "ModelShape",
    "Part",
    "Split",
    "Weight",
    "decoder_shape",
    "standard_layer",
]
