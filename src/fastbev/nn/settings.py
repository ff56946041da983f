"""The base of every model's typed configuration."""

from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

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

    def replace(self: Same, **changes: Any) -> Same:
        """A checked copy with some values changed."""
        return type(self)(**(dict(self) | changes))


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
