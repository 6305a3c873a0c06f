"""Keep a chat template's control tokens apart from the same spellings in a message.

A message that spelled `<|im_end|>` could otherwise end its own turn, and speak as the system.
Each control token gets an alias: a random word that no message holds.

1. `hide` replaces the spellings in a message by their aliases.
2. The template renders the messages. Any spelling in the result is now the template's own.
3. `encode` swaps spellings and aliases, which gives the messages their text back. Its tokenizer
   reads spellings as plain text, and aliases as the control tokens.
"""

import copy
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property

from tokenizers import AddedToken, Tokenizer


def token_ids(tokenizer: Tokenizer, text: str, add_special_tokens: bool = True) -> list[int]:
    """A batch of one, since `Tokenizer.encode` holds the GIL and would stall an event loop."""
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return encoding.ids


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self._tokens = {token_id: token for token_id, token in added.items() if token.special}
        stem = secrets.token_hex(16)
        self._aliases = {
            token.content: f"alias{stem}number{token_id}end"
            for token_id, token in self._tokens.items()
        }
        self._spellings = _any_of(self._aliases)

    def find(self, text: str) -> str | None:
        """The first control token that the text spells."""
        found = self._spellings.search(text)
        return found[0] if found else None

    def hide(self, text: str) -> str:
        return self._spellings.sub(lambda found: self._aliases[found[0]], text)

    def encode(self, rendered: str) -> list[int]:
        """The tokens of a chat that was rendered from hidden messages."""
        swaps = self._aliases | {alias: spelling for spelling, alias in self._aliases.items()}
        swapped = _any_of(swaps).sub(lambda found: swaps[found[0]], rendered)
        tokenizer, control_ids = self._alias_tokenizer
        ids = token_ids(tokenizer, swapped, add_special_tokens=False)
        return [control_ids.get(token_id, token_id) for token_id in ids]

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, Mapping[int | None, int]]:
        """The tokenizer of step 3, and the control token's id for each alias's id."""
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = True
        aliases = {
            token_id: AddedToken(
                self._aliases[token.content],
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._tokens.items()
        }
        tokenizer.add_tokens(list(aliases.values()))
        return tokenizer, {
            tokenizer.token_to_id(alias.content): token_id for token_id, alias in aliases.items()
        }


def _any_of(words: Iterable[str]) -> re.Pattern[str]:
    """The longest match wins, as in a tokenizer. With no words, nothing matches."""
    longest_first = sorted(words, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
