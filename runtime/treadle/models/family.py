"""What a family of models is, and the table of those that are known."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle import InvalidArgumentError
from treadle.models.errors import ModelError
from treadle.models.settings import Settings
from treadle.models.tensors import Module


@dataclass(frozen=True)
class Family:
    """How to run the checkpoints whose `config.json` has this `model_type`."""

    model_type: str
    settings: type[Settings]
    network: type[Module]
    """Built as `network(tensors, settings)`."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions and their replacements, from other spellings to the network's names."""
    tiny: Mapping[str, Any] = field(default_factory=dict)
    """The settings of a very small model, which the testkit writes."""

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name


_FAMILIES: dict[str, Family] = {}


def register(family: Family, replace: bool = False) -> None:
    """Let every model class load this family's checkpoints."""
    if family.model_type in _FAMILIES and not replace:
        raise InvalidArgumentError(
            f"register: there is already a family {family.model_type!r}. Pass replace=True"
        )
    _FAMILIES[family.model_type] = family


def find_family(model_type: object, where: str) -> Family:
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ModelError(
            f"{where}: model_type {model_type!r:.80} is not a known family. Those are "
            f"{', '.join(sorted(_FAMILIES))}. Add your own with treadle.models.register"
        )
    return _FAMILIES[model_type]
