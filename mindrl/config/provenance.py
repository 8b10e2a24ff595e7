"""Where a recipe came from, so that messages can speak in the file's own keys."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field


@dataclass
class Provenance:
    """A recipe's file and dialect, which of the file's keys gave each of ours, and what reading them found."""

    # The file's name, without its suffix.
    name: str = "recipe"
    dialect: str = "mindrl"
    # The hardware that recipes of this dialect are written for.
    hardware: str | None = None
    # Made by shrinking another recipe, whose idle settings are not this run's business.
    rehearses: bool = False
    # The dotted keys that the command line or the call set, over the file's.
    overridden: frozenset[str] = frozenset()
    # For each of our keys, the file's keys that gave it its value.
    origins: dict[str, list[str]] = field(default_factory=dict)
    # The rest are about the file's own keys.
    no_effect: dict[str, str] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def in_file_keys(self, reasons: Mapping[str, str], changed: Collection[str]) -> dict[str, str]:
        """Restate why keys of ours have no effect, in the keys that the user wrote.

        A file's key is reported when all the keys that it feeds have a reason. One of ours that was not translated is
        reported if it is among the `changed`.
        """
        live = {source for key, sources in self.origins.items() if key not in reasons for source in sources}
        found = {}
        for key, reason in reasons.items():
            sources = self.origins.get(key)
            if sources is None:  # the user wrote our key itself, if anything
                sources = [key] if key in changed else []
            for source in sources:
                if source not in live:
                    found[source] = reason
        return found

    def with_sources(self, message: str) -> str:
        """A message about our keys, followed by the file's keys behind them."""
        sources: list[str] = []
        for key, origins in self.origins.items():
            section, _, name = key.rpartition(".")
            if key in message or (f"{section}:" in message and re.search(rf"\b{name}\b", message)):
                sources += [origin for origin in origins if origin not in sources]
        return f"{message} (in this recipe: {', '.join(sources)})" if sources else message
