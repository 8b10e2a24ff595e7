"""Keys of the schema that this release reads, and cannot run."""

from collections.abc import Iterator

from mindrl.config.schema import Recipe


def _rules(recipe: Recipe) -> Iterator[tuple[object, str, str]]:
    """(when, key, reason)"""
    yield recipe.run.trackers, "run.trackers", "trackers are not supported yet; metrics.jsonl has every metric"


def unbuilt_keys(recipe: Recipe) -> dict[str, str]:
    return {key: reason for when, key, reason in _rules(recipe) if when}


def unsupported(recipe: Recipe) -> dict[str, str]:
    """By the file's own keys, where it has one for the setting."""
    found = dict(recipe.provenance.unsupported)
    for key, reason in unbuilt_keys(recipe).items():
        found.update(dict.fromkeys(recipe.provenance.origins.get(key) or [key], reason))
    return found
