"""The tokenizer that users see."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from treadle import TreadleError
from treadle.models.errors import ModelError
from treadle.models.source import Source, locate
from treadle.models.text.folder import read_folder
from treadle.models.text.gguf import read_gguf
from treadle.models.text.inputs import Encoded, InputEncoder, Item
from treadle.models.text.pieces import Pieces, token_id
from treadle.models.text.pipelines import lower_case_first
from treadle.models.text.stream import TextStream
from treadle.models.text.vocabulary import Vocabulary, encode_texts
from treadle.models.threads import in_thread

if TYPE_CHECKING:
    from treadle.models.text.chat import ChatEncoder


class Tokenizer:
    """A checkpoint's own tokenizer and chat template. Threads may share one.

    Encoding lets go of the GIL, so a long text in a worker thread leaves an event loop free.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._pieces = Pieces(vocabulary.pipeline)
        self.stop_ids = vocabulary.stop_ids
        """Every token that ends a reply."""
        self.control_ids = frozenset(self._pieces.controls)
        """The tokens that `decode` leaves out."""
        self.has_chat_template = "default" in vocabulary.templates
        self.tool_template = vocabulary.templates.get("tool_use") or vocabulary.templates.get(
            "default", ""
        )
        """The source of the template for a chat with tools."""

    @classmethod
    async def load(cls, source: str | os.PathLike[str]) -> Self:
        """Read the tokenizer of a Hub name, a folder or a GGUF, in a worker thread."""
        return await in_thread(lambda: cls.read(locate(source)))

    @classmethod
    def read(cls, source: Source, *, lower_case: bool = False) -> Self:
        """As `load`, but it blocks, and takes a model that was already located.

        With `lower_case`, text is put in lower case before anything else is done to it.
        """
        metadata = source.inspect().metadata if source.is_gguf else None
        try:
            vocabulary = read_folder(source) if metadata is None else read_gguf(metadata)
            if lower_case:
                lower_case_first(vocabulary.pipeline)
            return cls(vocabulary)
        except ModelError as error:
            reason = str(error).removeprefix(f"{source.name}: ")
            raise ModelError(f"{source.name}: {reason}") from None
        except (TreadleError, OSError, MemoryError):
            raise
        except Exception as error:  # The library raises this very class for a bad vocabulary.
            raise ModelError(
                f"{source.name}: the tokenizer is damaged: {error!r}. Download or save it again"
            ) from error

    @property
    def size(self) -> int:
        """One more than the highest id. A model may have more rows than this."""
        return self._extent[0]

    @cached_property
    def unused_ids(self) -> frozenset[int]:
        """The ids below `size` that stand for no text, and so must never be drawn."""
        return (self._extent[1] | self._vocabulary.padding_ids) - self.stop_ids

    @cached_property
    def _extent(self) -> tuple[int, frozenset[int]]:
        """The size, and the gaps below it."""
        ids = set(self._vocabulary.pipeline.get_vocab().values())
        size = max(ids, default=-1) + 1
        return size, frozenset(range(size)) - ids if len(ids) < size else frozenset()

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, with no BOS or EOS added. It may spell control tokens."""
        (ids,) = encode_texts(self._vocabulary.pipeline, [text])
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """As `encode`, with the tokens that the model expects around a raw prompt, such as BOS."""
        (ids,) = encode_texts(self._vocabulary.pipeline, [text], add_special_tokens=True)
        return ids

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> list[int]:
        """The prompt for the assistant's next turn. `variables` go to the chat template.

        Only the template makes control tokens. Whatever the arguments spell stays text.
        """
        return self._chats.encode(messages, tools, variables)

    def encode_inputs(
        self, items: Sequence[Item], max_length: int, truncate: bool = False, first: int = 0
    ) -> list[Encoded]:
        """An encoder's inputs for texts or pairs of texts, with their special tokens.

        An item of more than `max_length` tokens is an error. With `truncate` it is cut instead,
        and of a pair the longer text is cut first. Errors count the items from `first`.
        """
        return self._inputs.encode(items, max_length, truncate, first)

    def decode(self, ids: Iterable[int], *, keep_control: bool = False) -> str:
        """The text of tokens. Control tokens are left out, unless `keep_control`."""
        hidden = {} if keep_control else self._pieces.controls
        return self._pieces.text([token for token in map(token_id, ids) if token not in hidden])

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        return self._pieces.piece(token)

    def stream(
        self,
        prompt_ids: Sequence[int] = (),
        stop: str | Sequence[str] = (),
        *,
        keep_control: bool | Collection[str] = False,
    ) -> TextStream:
        """A decoder for the tokens that follow a prompt. Its text ends before any `stop` string.

        `keep_control` may also spell the only control tokens to keep.
        """
        stops = [stop] if isinstance(stop, str) else stop
        return TextStream(self._pieces, prompt_ids, stops, keep_control)

    @cached_property
    def _inputs(self) -> InputEncoder:
        return InputEncoder(self._vocabulary)

    @cached_property
    def _chats(self) -> "ChatEncoder":
        from treadle.models.text.chat import ChatEncoder  # Jinja is slow to import.

        return ChatEncoder(self._vocabulary, self._pieces.controls)
