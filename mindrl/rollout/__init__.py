"""On the driver: prompts in, rewarded samples out.

The `generator` moves each `episode` between the `engine` and its environment's `turns`, and `reward` puts its reward
together. `weight_sync` brings the engine to the actor's weights, and `agreement` checks that they arrived.
"""
