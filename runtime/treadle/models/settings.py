"""The base of every family's settings."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from treadle.models.errors import ModelError


class Settings(BaseModel):
    """The keys of a settings file that can change a model's numbers.

    Declare every key that the family's reference implementation reads, with the same default. A
    value that is not implemented must fail to validate, as it does outside a `Literal`. The other
    keys are inert, since the reference never reads them.
    """

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, config: Mapping[str, Any], where: str) -> Self:
        """`where` names the file in the error."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            faults = "; ".join(map(_describe, error.errors()))
            raise ModelError(f"{where}: {faults}") from None


def _describe(fault: Mapping[str, Any]) -> str:
    key = ".".join(map(str, fault["loc"]))
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{key} is missing"
    return f"cannot run {key} = {fault['input']!r:.100}: {reason}" if key else str(reason)
