"""What a family of models is, and the table of those that are known."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from treadle import InvalidArgumentError
from treadle.models.errors import ModelError, listed
from treadle.models.settings import Settings
from treadle.models.tensors import Module, Tensors

S = TypeVar("S", bound=Settings)

ENTRY_POINT_GROUP = "treadle.families"

_ALWAYS_IGNORED = (
    "model_type|_name_or_path|auto_map|transformers_version|(torch_)?dtype|tokenizer_class",
    "(bos|eos|pad)_token_id|id2label|label2id|task_specific_params",
    "use_cache|output_(attentions|hidden_states|router_logits)",
    ".*dropout(_prob|_rate)?|.*_pdrop|initializer_range|gradient_checkpointing|pretraining_tp",
    # These are read for every family, by `fp8.py` and `encoding/files.py`.
    "quantization_config|sentence_transformers|sbert_ce_default_activation_function",
)
"""Keys of `config.json` that change no family's network in inference."""


class Family:
    """How to run the checkpoints whose `config.json` has this `model_type`.

    `network` is a class, built as `network(tensors, settings)`. `renames` maps regular expressions
    to replacements, from other spellings of tensors to the network's. `tiny` is the settings of a
    very small model, which the testkit writes. A key that `settings` does not declare is refused,
    unless it matches a regular expression in `ignored_keys`.
    """

    def __init__(
        self,
        model_type: str,
        settings: type[S],
        network: Callable[[Tensors, S], Module],
        renames: Mapping[str, str] | None = None,
        tiny: Mapping[str, Any] | None = None,
        ignored_keys: Sequence[str] = (),
    ) -> None:
        if not (isinstance(network, type) and issubclass(network, Module)):
            raise InvalidArgumentError(
                f"Family: network must be a subclass of Decoder or EncoderNetwork, got {network!r}"
            )
        self.model_type = model_type
        self.settings: type[Settings] = settings
        self.network: type[Module] = network
        self.renames, self.tiny = renames or {}, tiny or {}
        self._ignored_keys = "|".join([*_ALWAYS_IGNORED, *ignored_keys])

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def builder(self, config: Mapping[str, Any], where: str) -> Callable[[Tensors], Module]:
        """Check a `config.json`, and give what builds its network. `where` names it in errors."""
        settings, declared = self.settings.parse(config, where), self.settings.declared_keys()
        undeclared = [key for key in config if key not in declared]
        if unknown := [key for key in undeclared if not re.fullmatch(self._ignored_keys, key)]:
            raise ModelError(
                f"{where}: {self.settings.__name__} does not declare {listed('key', unknown)}. "
                "Add a field for a key that changes the result, and list any other in the "
                "family's ignored_keys"
            )
        network: Callable[..., Module] = self.network
        return lambda tensors: network(tensors, settings)


_FAMILIES: dict[str, Family] = {}
BUILT_IN: list[Family] = []


def register(family: Family, replace: bool = False) -> None:
    """Let every model class load this family's checkpoints."""
    if family.model_type in _FAMILIES and not replace:
        raise InvalidArgumentError(
            f"register: there is already a family {family.model_type!r}. Pass replace=True"
        )
    _FAMILIES[family.model_type] = family


def register_built_in(
    model_type: str,
    settings: type[S],
    network: Callable[[Tensors, S], Module],
    renames: Mapping[str, str],
    tiny: Mapping[str, Any],
) -> None:
    """Tests show that `settings` has each key that transformers reads, so others are ignored."""
    family = Family(model_type, settings, network, renames, tiny, ignored_keys=[".*"])
    register(family)
    BUILT_IN.append(family)


def find_family(model_type: object, where: str) -> Family:
    if isinstance(model_type, str) and model_type not in _FAMILIES:
        _import_plugin(model_type, where)
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ModelError(
            f"{where}: model_type {model_type!r:.80} is not a known family. Those are "
            f"{', '.join(sorted(_FAMILIES))}. Add your own with treadle.models.register, "
            f"or install a package that has it as a {ENTRY_POINT_GROUP} entry point"
        )
    return _FAMILIES[model_type]


def _import_plugin(model_type: str, where: str) -> None:
    """Import the module that an installed package names for this family, if one does."""
    from importlib.metadata import entry_points

    points = {each.value: each for each in entry_points(group=ENTRY_POINT_GROUP, name=model_type)}
    if len(points) > 1:
        raise ModelError(
            f"{where}: {' and '.join(sorted(points))} each claim the family {model_type!r}. "
            "Keep only one installed"
        )
    for module, point in points.items():
        try:
            point.load()
        except Exception as error:
            raise ModelError(f"{where}: importing {module} failed: {error!r}") from error
        if model_type not in _FAMILIES:
            raise ModelError(f"{where}: importing {module} did not register {model_type!r}")
