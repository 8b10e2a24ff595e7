"""The schema and its values, by dotted key."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from pydantic.fields import FieldInfo

from mindrl.config.schema import Recipe, Section


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _walk(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


@cache
def schema_keys() -> dict[str, FieldInfo]:
    return dict(_walk(Recipe, ""))


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each key of the schema that a dumped recipe has."""
    flat = {}
    for key in schema_keys():
        *sections, name = key.split(".")
        holder = values
        for section in sections:
            holder = holder.get(section, {})
        if name in holder:
            flat[key] = holder[name]
    return flat


def changed_keys(recipe: Recipe) -> list[str]:
    """Keys that are not at their default. A layout taken over from the actor is its role's default."""
    defaults = Recipe(model=recipe.model).model_dump()
    for name in ("reference", "critic", "reward_model"):
        if getattr(recipe, name).parallel == recipe.actor.parallel:
            defaults[name]["parallel"] = recipe.actor.parallel.model_dump()
    flat_defaults = flatten(defaults)
    return [key for key, value in flatten(recipe.model_dump()).items() if value != flat_defaults[key]]
