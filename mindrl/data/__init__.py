"""Prompts in, token ids out; samples; packing and batching."""
