"""An encoder's network and all that follows it, checked from settings and headers alone."""

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any, Literal, TypeAlias

from treadle import DataType, DTypeLike, QuantLike, TensorLike
from treadle.models.checkpoint import Checkpoint, Network, read_checkpoint
from treadle.models.encoding import files, steps
from treadle.models.encoding.files import read_settings
from treadle.models.encoding.network import EncoderNetwork
from treadle.models.encoding.packing import Packed
from treadle.models.encoding.pooling import Pooling
from treadle.models.errors import ModelError
from treadle.models.family import find_family
from treadle.models.source import Source, locate
from treadle.models.tensors import Tensors

Task: TypeAlias = Literal["embed", "score"]

_FIRST_TOKEN = Pooling.model_construct(pooling_mode=("cls",))


def is_encoder(source: Source) -> bool:
    config = source.json("config.json")
    if not isinstance(config, dict):  # Older sentence-transformers put the network in a folder.
        return source.has("modules.json")
    family = find_family(config.get("model_type"), f"{source.name}, config.json")
    return issubclass(family.network, EncoderNetwork)


class Pipeline:
    """Making one blocks, and reads no weights. It computes once its `checkpoints` are loaded."""

    def __init__(
        self,
        source: Source | str | PathLike[str],
        quantize: QuantLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.source = source = locate(source)
        modules = files.read_modules(source)
        self._has_modules = bool(modules)
        self.model_file, self.transformer_file = files.ModelFile(), files.TransformerFile()
        self.transformer = source
        """The folder of the network and its tokenizer."""
        if modules:
            self.transformer = source.within(modules[0].path)
            self.transformer_file = files.read_transformer_file(self.transformer)
            model_file = "config_sentence_transformers.json"
            self.model_file = read_settings(files.ModelFile, source, model_file)
            self._check_order([module.kind for module in modules])
        overrides = dict(self.transformer_file.config_kwargs or {})
        if modules[1:]:  # They work on the tokens' states, whatever head the network once had.
            overrides["architectures"] = None
        main = read_checkpoint(
            self.transformer, EncoderNetwork, quantize=quantize, dtype=dtype, overrides=overrides
        )
        self.network, self.config = main.network, main.config
        self.checkpoints: list[Checkpoint[Any]] = [main]
        """The network's, and then one for each later module that has weights."""
        self.pooling = Pooling()
        if modules[1:]:
            folder = source.within(modules[1].path)
            self.pooling = read_settings(Pooling, folder, "config.json", required=True)
        self._width = self.network.width * len(self.pooling.pooling_mode)
        self._steps: list[Callable[[TensorLike], TensorLike]] = []
        self._steps_give_scores = False
        for module in modules[2:]:
            self._add_step(module.kind, source.within(module.path))
        self.widths = self._widths()
        """Of the result of each task that the model can do."""
        self.max_length, self.activation = self._max_length(), self._score_activation()

    def _check_order(self, kinds: Sequence[str]) -> None:
        if self.transformer_file.transformer_task == "sequence-classification":
            is_known = list(kinds) == ["Transformer"]
        else:
            first = "Transformer", "Pooling"
            is_known = tuple(kinds[:2]) == first and not set(kinds[2:]) & set(first)
        if not is_known:
            raise ModelError(
                f"{self.source.name}, modules.json: cannot run {', '.join(kinds)} in this order. "
                "A Transformer comes first, and is followed by one Pooling unless it classifies"
            )

    def _add_step(self, kind: str, folder: Source) -> None:
        if self._steps_give_scores:
            raise ModelError(f"{folder.name}: cannot run {kind} after the module that gives scores")
        if kind == "Normalize":
            read_settings(steps.NormalizeSettings, folder, "config.json")
            self._steps.append(lambda x: steps.normalize(self.network.ops, x))
        elif kind == "LayerNorm":
            self._steps.append(self._checked(folder, partial(steps.layer_norm, width=self._width)))
        else:
            dense = read_settings(steps.DenseSettings, folder, "config.json", required=True)
            if dense.in_features != self._width:
                raise ModelError(
                    f"{folder.name}, config.json: in_features is {dense.in_features}, "
                    f"but the module before gives {self._width}"
                )
            self._steps.append(self._checked(folder, partial(steps.Dense, settings=dense)))
            self._width = dense.out_features
            self._steps_give_scores = dense.module_output_name == "scores"

    def _checked(self, folder: Source, build: Callable[[Tensors], Network]) -> Network:
        checkpoint = Checkpoint(folder, build, config={}, dtype=DataType.FLOAT32)
        self.checkpoints.append(checkpoint)
        return checkpoint.network

    def _widths(self) -> dict[Task, int]:
        if self._steps_give_scores:
            return {"score": self._width}
        widths: dict[Task, int] = {}
        if self.network.labels:
            widths["score"] = len(self.network.labels)
        if self.model_file.model_type == "SentenceTransformer":
            widths["embed"] = min(self._width, self.model_file.truncate_dim or self._width)
        if not widths:
            raise ModelError(
                f"{self.source.name} is saved as a CrossEncoder, but nothing in it gives scores: "
                "its architectures name no sequence classifier, and no Dense module does"
            )
        return widths

    @property
    def labels(self) -> tuple[str, ...]:
        return self.network.labels or tuple(
            f"LABEL_{at}" for at in range(self.widths.get("score", 0))
        )

    def why_not(self, task: Task) -> str:
        """For a task that is not in `widths`."""
        if task == "embed":
            return "it is saved as a cross-encoder, which gives scores. Use `score`"
        if self._has_modules:
            return "its modules.json describes a model that gives vectors. Use `embed`"
        return (
            f"its config.json has architectures = {self.config.get('architectures')!r:.100}, "
            "and only one that ends in ForSequenceClassification gives scores for a whole text"
        )

    def _max_length(self) -> int:
        about_text = read_settings(files.TokenizerFile, self.transformer, "tokenizer_config.json")
        stated = self.transformer_file.max_length or about_text.model_max_length
        if self.network.context < 1:
            raise ModelError(
                f"{self.transformer.name}, config.json: max_position_embeddings leaves no "
                "position for a token"
            )
        return int(min(stated or self.network.context, self.network.context))

    def _score_activation(self) -> files.ScoreActivation:
        """The one that is saved, and otherwise a sigmoid for a lone label."""
        where = f"{self.transformer.name}, config.json"
        saved = (
            self.model_file.activation_fn
            or files.OlderActivation.parse(self.config, where).activation
        )
        return saved or ("sigmoid" if len(self.labels) == 1 else "identity")

    def forward(self, task: Task, batch: Packed, depth: int | None = None) -> TensorLike:
        """`[texts, width]` in float32. With a `depth`, only that many blocks run."""
        network, backend = self.network, self.network.tensors.backend
        states = network.forward(batch, depth)
        if task == "score" and network.classifier is not None:
            return self._in_float32(network.classifier(_FIRST_TOKEN.pool(backend, states, batch)))
        x = self.pooling.pool(backend, self._in_float32(states), batch)
        for step in self._steps:
            x = step(x)
        return x[:, : self.widths[task]]

    def _in_float32(self, x: TensorLike) -> TensorLike:
        if x.dtype == DataType.FLOAT32:
            return x
        return self.network.tensors.backend.factory.from_tensor(x, DataType.FLOAT32)
