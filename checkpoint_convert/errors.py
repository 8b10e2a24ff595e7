"""The errors that reading, converting and verifying a checkpoint raise."""


class CheckpointError(Exception):
    """A model, checkpoint or layout cannot be used. The message names the cause."""


class VerificationError(Exception):
    """The result of a conversion differs from its source."""
