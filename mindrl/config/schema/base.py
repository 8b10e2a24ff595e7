"""The types that sections are made of."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
Names = Text | Annotated[list[Text], Field(min_length=1)]
Auto = Literal["auto"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def as_list(value: Any) -> Any:
    """A list or tuple as a list, and any other value as a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def names_in(names: str | list[str]) -> list[str]:
    """The names in a value of type `Names`, which holds one name or several."""
    return as_list(names)


def number_list(value: Any) -> Any:
    """Read `98,2,0` or a lone number as a list. What is not a number is left for the schema to refuse."""
    if isinstance(value, str):
        return [int(item) if item.strip().isdigit() else item for item in value.split(",")]
    return value if value is None else as_list(value)


def as_text(value: Any) -> Any:
    """Turn what YAML read as a boolean or a number back into text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


class Section(BaseModel):
    """A mapping of recipe keys. Unknown keys and wrong types are refused, and a key's docstring describes it."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True)
