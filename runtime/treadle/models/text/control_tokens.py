"""Keep a chat template's control tokens apart from the same spellings in what a user supplied.

A message that spelled `<|im_end|>` could otherwise end its own turn, and speak as the system. So
could two strings that a template joins, or a role that it puts between `<|` and `|>`.

1. `Marker` puts a random number after each character of the user's that could start a control
   token, or carry one on. Digits pass unchanged through filters such as `upper` and `tojson`.
2. The template renders the marked chat. A spelling that is still whole is the template's own.
3. If the unmarked chat has just those control tokens, its ids stand. This is the usual case.
4. Otherwise the template's own are replaced by aliases, and the marks are removed. A second
   tokenizer reads aliases as control tokens, and spellings as plain text.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any

from tokenizers import AddedToken, Tokenizer

from treadle.models.text.vocabulary import encode_texts

_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
"""The roles of which a template may build a control token, as Phi-3's does of `<|user|>`."""
_NOTHING = "(?!)"


class Marker:
    """Marks the strings of a chat for one template, sparing the `words` that it looks for."""

    def __init__(self, spellings: Collection[str], words: Collection[str]) -> None:
        self._all_spellings = "\0".join(spellings)
        spelled = re.compile(_any_of(spellings))
        harmless = {word for word in words if word and not spelled.search(word)}
        self._spared = {word for word in harmless if word.isidentifier()} | _ROLES
        # Tags such as `</think>`, by which a template takes a message apart.
        tags = [word for word in harmless if word not in self._all_spellings]
        self._opener = re.compile(f"(?!{_any_of(tags)}){_any_of(each[0] for each in spellings)}")
        self._closer = re.compile(_any_of(each[-1] for each in spellings))

    def mark(self, value: Any, mark: str) -> Any:
        if isinstance(value, str):
            return self._mark_text(value, mark)
        if isinstance(value, Mapping):
            return {self.mark(key, mark): self.mark(each, mark) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.mark(each, mark) for each in value]
        return value

    def _mark_text(self, text: str, mark: str) -> str:
        if text in self._spared or not text.strip():
            return text
        marked = self._opener.sub(lambda found: found[0] + mark, text)
        if not self._may_carry_on(text.strip()):
            return marked
        after_first = len(marked) - len(marked.lstrip()) + 1
        return marked[:after_first] + mark + marked[after_first:]

    def _may_carry_on(self, text: str) -> bool:
        """Whether the start of the text could be the middle or the end of a control token."""
        closer = self._closer.search(text)
        return (text[: closer.end()] if closer else text) in self._all_spellings


class ControlTokens:
    def __init__(self, pipeline: Tokenizer, spellings: Mapping[int, str]) -> None:
        self._pipeline = pipeline
        self._spellings = spellings
        self._ids = {spelling: token for token, spelling in spellings.items()}
        self._spelled = re.compile(_any_of(self._ids))
        self._alias_stem = secrets.token_hex(16)

    def encode(self, render: Callable[[Any], str], chat: Any, marker: Marker) -> list[int]:
        """The ids of `render(chat)`, with only the control tokens that the template wrote."""
        mark = str(10**20 + secrets.randbelow(10**20))
        text = render(chat)
        (ids,) = encode_texts(self._pipeline, [text])
        marked_chat = marker.mark(chat, mark)
        marked = text if marked_chat == chat else render(marked_chat)
        aliased, own = self._alias(marked, mark)
        if [token for token in ids if token in self._spellings] == own:
            return ids
        return self._encode_aliased(aliased)

    def _alias(self, marked: str, mark: str) -> tuple[str, list[int]]:
        """The unmarked text with aliases for the template's control tokens, and their ids."""
        own = []

        def replace(found: re.Match[str]) -> str:
            if marked.startswith(mark, found.end()):
                return found[0]  # Its last character is the user's.
            own.append(self._ids[found[0]])
            return self._alias_of(own[-1])

        return self._spelled.sub(replace, marked).replace(mark, ""), own

    def _alias_of(self, token: int) -> str:
        return f"alias{self._alias_stem}number{token}end"

    def _encode_aliased(self, text: str) -> list[int]:
        pipeline, real_ids = self._alias_pipeline
        (ids,) = encode_texts(pipeline, [text])
        return [real for token in ids for real in real_ids.get(token, [token])]

    @cached_property
    def _alias_pipeline(self) -> tuple[Tokenizer, Mapping[int | None, list[int]]]:
        """The tokenizer of step 4, and what those of its ids stand for that are not the model's."""
        model = self._pipeline.model
        pipeline = Tokenizer(model)
        pipeline.normalizer = self._pipeline.normalizer
        pipeline.pre_tokenizer = self._pipeline.pre_tokenizer
        added = self._pipeline.get_added_tokens_decoder()
        for at in self._spellings:
            flags = {"lstrip": added[at].lstrip, "rstrip": added[at].rstrip, "normalized": False}
            added[at] = AddedToken(self._alias_of(at), **flags)
        pipeline.add_tokens(list(added.values()))
        # A model can reach a control token from plain text too. It is then spelled out.
        letter_by_letter: dict[int | None, list[int]] = {
            at: [piece.id for letter in spelling for piece in model.tokenize(letter)]
            for at, spelling in self._spellings.items()
            if model.token_to_id(spelling) == at and spelling.lower() not in ("<unk>", "[unk]")
        }
        renumbered = {pipeline.token_to_id(token.content): [at] for at, token in added.items()}
        return pipeline, letter_by_letter | renumbered


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It branches as a trie, since there are thousands."""
    ordered = sorted(set(words))
    if not ordered:
        return _NOTHING
    # What the first and the last share, all between them share.
    letters = zip(ordered[0], ordered[-1], strict=False)
    stem = "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], letters))
    endings = [word.removeprefix(stem) for word in ordered if word != stem]
    if not endings:
        return re.escape(stem)
    branches = "|".join(_any_of(group) for _, group in groupby(endings, lambda word: word[0]))
    return f"{re.escape(stem)}(?:{branches}){'?' if ordered[0] == stem else ''}"
