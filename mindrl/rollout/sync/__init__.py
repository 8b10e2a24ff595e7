"""Weights from the actor's layout to any sampler's, as Hugging Face tensors in buckets."""
