"""On the driver: saving a run, resuming it and exporting its model. The ranks write the tensors themselves."""
