"""What the driver and the ranks say to each other.

`worker`, `engines` and `sampler` declare the methods that a rank answers, and `calls` is how the driver calls them.
`specs`, `requests` and `weight_sync` hold their arguments and results. Nothing here imports Megatron or Ray.
"""
