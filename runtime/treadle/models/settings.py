"""The base of every family's settings."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from treadle.models.errors import ModelError

Size: TypeAlias = Annotated[int, Field(gt=0, le=1 << 30)]
LayerCount: TypeAlias = Annotated[int, Field(gt=0, le=512)]


class Settings(BaseModel):
    """The keys of a settings file that can change a model's numbers.

    Declare every key that the family's reference implementation reads, with the same default. A
    value that is not implemented must fail to validate, as it does outside a `Literal`.
    """

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False, defer_build=True)

    synonyms: ClassVar[Mapping[str, str]] = {}
    """Other spellings of keys, and the field that each stands for."""

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, config: Any) -> Any:
        if not isinstance(config, Mapping):
            return config
        config = dict(config)
        for other, key in cls.synonyms.items():
            if other in config and config.setdefault(key, config[other]) != config[other]:
                raise ValueError(f"{other} and {key} are one setting, but their values differ")
        return config

    @classmethod
    def declared_keys(cls) -> list[str]:
        """As a file spells them."""
        return [*(field.alias or name for name, field in cls.model_fields.items()), *cls.synonyms]

    @classmethod
    def parse(cls, config: Mapping[str, Any], where: str) -> Self:
        """`where` names the file in the error."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            faults = "; ".join(map(_describe, error.errors()))
            raise ModelError(f"{where}: {faults}") from None


def require_multiple(settings: Settings, key: str, of: str) -> None:
    value, divisor = getattr(settings, key), getattr(settings, of)
    if value % divisor:
        raise ValueError(f"{key} = {value} must be a multiple of {of} = {divisor}")


def require_at_most(settings: Settings, key: str, limit: str) -> None:
    value, most = getattr(settings, key), getattr(settings, limit)
    if value > most:
        raise ValueError(f"{key} = {value} must not exceed {limit} = {most}")


def _describe(fault: Mapping[str, Any]) -> str:
    key = ".".join(map(str, fault["loc"]))
    reason = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{key} is missing"
    if key and fault["type"] == "value_error" and isinstance(fault["input"], Mapping):
        return f"{key}: {reason}"
    return f"cannot run {key} = {fault['input']!r:.100}: {reason}" if key else str(reason)
