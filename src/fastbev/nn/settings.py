"""The base of every model's typed configuration."""

import re
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from fastbev.errors import Error
from fastbev.geometry import checks

Same = TypeVar("Same", bound="Settings")


class Settings(BaseModel):
    """Immutable and checked. A bad value or an unknown key raises an Error that names it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    if not TYPE_CHECKING:  # type checkers keep the signature made from the fields

        def __init__(self, /, **values):
            try:
                super().__init__(**values)
            except ValidationError as failure:
                raise Error(_first_problem(failure)) from None

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: object, field: ValidationInfo) -> object:
        return _meant(value, cls.model_fields[field.field_name or ""].annotation)

    def replace(self: Same, **changes: Any) -> Same:
        """A checked copy with some values changed."""
        return type(self)(**(dict(self) | changes))


def _meant(value: object, annotation: object) -> object:
    """Reads a choice in any letter case, and a whole number such as `1e4`."""
    if isinstance(value, list | tuple) and get_origin(annotation) is tuple:
        return [_meant(item, get_args(annotation)[0]) for item in value]
    if not isinstance(value, str):
        return value
    if get_origin(annotation) is Literal:
        return next((each for each in get_args(annotation) if str(each) == value.lower()), value)
    if annotation is int and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value):
        return float(value)  # which is refused unless it is whole
    for part in get_args(annotation):  # of a union, or an annotated type
        value = _meant(value, part)
    return value


def _first_problem(failure: ValidationError) -> str:
    problem = failure.errors()[0]
    key = " ".join(".".join(map(str, problem["loc"])).split())
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    if problem["type"] == "extra_forbidden":
        return f"unknown setting {key}"
    if problem["type"] == "missing":
        return f"the setting {key} is missing"
    return f"{key} is {checks.shown(problem['input'])}: {problem['msg'].lower()}"
