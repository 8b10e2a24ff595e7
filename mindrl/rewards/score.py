"""What the built-in verifiers return."""


class Score(float):
    """A number that also tells which answer was found in the response, so that a reward can be explained."""

    extracted: str | None

    def __new__(cls, value: float, extracted: str | None = None) -> "Score":
        score = super().__new__(cls, value)
        score.extracted = extracted
        return score
