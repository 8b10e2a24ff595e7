"""One module per model family; see `checkpoint_convert.family`."""
