"""Checkpoint formats. Each reads into a `Source` and writes from one."""
