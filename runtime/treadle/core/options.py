"""Options, from keyword arguments or from `TREADLE_*` environment variables."""

from typing import Annotated, Any, Self

from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from treadle_interfaces import InvalidArgumentError


class Options(BaseSettings):
    """What every backend takes."""

    model_config = SettingsConfigDict(env_prefix="TREADLE_", env_ignore_empty=True, frozen=True)

    memory_limit: Annotated[ByteSize, Field(gt=0)] | None = None
    """Bytes, or text such as "4GiB". The default is all that the device or container has."""

    @classmethod
    def read(cls, backend: str, **given: Any) -> Self:
        """An argument that is None leaves the option to the environment."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            faults = (f"{e['loc'][0]}={e['input']!r}: {e['msg']}" for e in error.errors())
            raise InvalidArgumentError(
                f"{backend}: bad option {'; '.join(faults)}. The options, which TREADLE_* "
                f"variables also set, are {', '.join(cls.model_fields)}"
            ) from None
