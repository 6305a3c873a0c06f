"""What the bodies of all requests are built from."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError, to_json

from treadle.server import limits

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
"""A list whose check ends at its first bad item."""


def _listed(value: Any) -> Any:
    is_ids = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_ids or isinstance(value, str) else value


def _or_string(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, str) else check(value)


def _within_schema_limit(schema: dict[str, Any]) -> dict[str, Any]:
    if (size := len(to_json(schema))) > limits.SCHEMA_BYTES:
        raise ValueError(f"its {size:,} bytes are over the limit of {limits.SCHEMA_BYTES:,}")
    return schema


ONE_OR_MANY = BeforeValidator(_listed)
"""A text, or a list of token ids, stands for a list of one."""
OR_STRING = WrapValidator(_or_string)
"""Lets a string pass too. A union would blame the string, whatever is wrong with the other type."""

TextOrIds = Annotated[Items[StrictInt], OR_STRING]
Schema = Annotated[dict[str, Any], AfterValidator(_within_schema_limit)]


def bad_field(name: str, reason: str) -> PydanticCustomError:
    """For a check of a whole object to raise, when one of its fields is at fault."""
    return PydanticCustomError("bad_field", reason, {"field": (name,)})


class Fields(BaseModel):
    """A JSON object. A field that is null is absent, and one that is not known is refused."""

    model_config = ConfigDict(allow_inf_nan=False)

    inert: ClassVar[frozenset[str]] = frozenset()
    """Fields that never change the answer."""
    neutral: ClassVar[dict[str, Any]] = {}
    """Fields that are not implemented, each with the one value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        known = {field.alias or name for name, field in cls.model_fields.items()}
        kept = {}
        for name, value in given.items():
            if value is None or name in cls.inert:
                continue
            if name in cls.neutral:
                if value != cls.neutral[name]:
                    only = to_json(cls.neutral[name]).decode()
                    raise bad_field(name, f"this is not supported, except as {only}")
            elif name in known or cls.model_config.get("extra") == "allow":
                kept[name] = value
            else:
                raise bad_field(name, "this is not supported. Leave it out")
        return kept


class ModelRequest(Fields):
    inert = frozenset({"user"})

    model: str = Field("", max_length=limits.NAME_CHARACTERS)
