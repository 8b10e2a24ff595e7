"""One short file for each stage, the steps that they are made of, and the `loop` that they share.

`mindrl.config.stages` declares each stage: its roles, its source of batches, its step and its headline metric.
"""
