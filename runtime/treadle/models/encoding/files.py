"""The settings files of sentence-transformers, as its old and new versions save them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

from pydantic import (
    AliasChoices,
    AliasPath,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from treadle.models.encoding.steps import torch_class
from treadle.models.errors import ModelError
from treadle.models.settings import Settings
from treadle.models.source import Source

S = TypeVar("S", bound=Settings)

ScoreActivation: TypeAlias = Literal["identity", "sigmoid", "tanh", "softmax"]
_SavedActivation: TypeAlias = Annotated[ScoreActivation | None, BeforeValidator(torch_class)]

MODULES = "Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_OUTPUT_OF_TASK = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
}


class ModuleEntry(Settings):
    """One item of `modules.json`."""

    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if not (self.type.startswith("sentence_transformers.") and self.kind in MODULES):
            raise ValueError(
                f"cannot run the module {self.type!r:.100}. Those known are {', '.join(MODULES)}"
            )
        return self


class ModelFile(Settings):
    """`config_sentence_transformers.json`."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = Field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: _SavedActivation = None

    @property
    def all_prompts(self) -> dict[str, str]:
        """An embedding model always has one for queries and one for documents, if only empty."""
        usual = {} if self.model_type == "CrossEncoder" else {"query": "", "document": ""}
        return usual | {name: prompt or "" for name, prompt in self.prompts.items()}

    @model_validator(mode="after")
    def _has_its_default_prompt(self) -> Self:
        if self.default_prompt_name not in (None, *self.all_prompts):
            raise ValueError(f"default_prompt_name {self.default_prompt_name!r} is not in prompts")
        return self


class _TokenizerArguments(Settings):
    """Any other would change the tokenizer, and so is refused."""

    model_config = ConfigDict(extra="forbid")

    model_max_length: PositiveInt | None = None
    trust_remote_code: bool | None = None
    use_fast: bool | None = None


class _ModelArguments(Settings):
    """Those that choose only how the same numbers are computed."""

    model_config = ConfigDict(extra="forbid")

    add_pooling_layer: bool | None = None
    attn_implementation: str | None = None
    dtype: str | None = None
    torch_dtype: str | None = None
    trust_remote_code: bool | None = None


class TransformerFile(Settings):
    """`sentence_bert_config.json`."""

    synonyms: ClassVar = {
        "tokenizer_args": "processor_kwargs",
        "model_args": "model_kwargs",
        "config_args": "config_kwargs",
    }

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] = (
        "feature-extraction"
    )
    modality_config: dict[str, Any] | None = None
    module_output_name: str | None = None
    tokenizer_name_or_path: None = None
    processing_kwargs: dict[str, Any] | None = None
    processor_kwargs: _TokenizerArguments | None = None
    model_kwargs: _ModelArguments | None = None
    config_kwargs: dict[str, Any] | None = None
    """These replace keys of `config.json`."""

    @property
    def max_length(self) -> int | None:
        of_tokenizer = self.processor_kwargs.model_max_length if self.processor_kwargs else None
        return of_tokenizer or self.max_seq_length

    @field_validator("processing_kwargs")
    @classmethod
    def _is_empty(cls, arguments: dict[str, Any] | None) -> None:
        if any((arguments or {}).values()):
            raise ValueError("arguments for each call of the tokenizer are not implemented")

    @model_validator(mode="after")
    def _takes_the_usual_output(self) -> Self:
        output, name = _OUTPUT_OF_TASK[self.transformer_task]
        usual = {"text": {"method": "forward", "method_output_name": output}}
        if self.modality_config not in (None, usual):
            raise ValueError(f"cannot run modality_config = {self.modality_config!r:.200}")
        if self.module_output_name not in (None, name):
            raise ValueError(f"cannot run module_output_name = {self.module_output_name!r:.100}")
        return self


class TokenizerFile(Settings):
    """`tokenizer_config.json`. With no limit, it has 1e30."""

    model_max_length: PositiveFloat | None = None


class OlderActivation(Settings):
    """Where older cross-encoders name their activation, in `config.json`."""

    activation: _SavedActivation = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("sentence_transformers", "activation_fn"),
            "sbert_ce_default_activation_function",
        ),
    )


def read_settings(kind: type[S], source: Source, file: str, required: bool = False) -> S:
    """An absent file gives the defaults, unless it is `required`."""
    config = source.json(file)
    if config is None and required:
        raise ModelError(f"{source.name} lacks {file}, which modules.json calls for")
    return _parse(kind, {} if config is None else config, f"{source.name}, {file}")


def read_transformer_file(source: Source) -> TransformerFile:
    file = next(filter(source.has, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
    return read_settings(TransformerFile, source, file)


def read_modules(source: Source) -> list[ModuleEntry]:
    """The modules that do something at inference, or none for a plain transformers checkpoint."""
    entries, where = source.json("modules.json"), f"{source.name}, modules.json"
    if entries is None:
        return []
    if not isinstance(entries, list) or not entries:
        raise ModelError(f"{where}: it must be a list of modules, got {entries!r:.100}")
    modules = [_parse(ModuleEntry, entry, where) for entry in entries]
    return [module for module in modules if module.kind != "Dropout"]


def _parse(kind: type[S], config: object, where: str) -> S:
    if not isinstance(config, Mapping):
        raise ModelError(f"{where}: expected a JSON object, got {config!r:.100}")
    return kind.parse(config, where)
