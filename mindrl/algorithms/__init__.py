"""Advantages, losses and KL, as pure tensor functions."""
