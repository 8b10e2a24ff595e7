"""A device's kernels and collectives, each against a known answer."""
