"""Monkey-patches of Megatron-Core."""
