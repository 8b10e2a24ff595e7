"""Dataset files to rows to token ids; `Sample`; sequence packing; micro-batches; saved rollouts."""
