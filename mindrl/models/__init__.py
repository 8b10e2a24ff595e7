"""Megatron-Core's GPTModel over a packed token stream."""

from patches import import_megatron

import_megatron()
