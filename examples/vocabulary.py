"""Text to tokens and back, from a Hugging Face folder or from a GGUF's own metadata."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models
from tokenizers import pre_tokenizers as splitters

from control_tokens import ControlTokens, token_ids

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_SPACES = r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_SPACES}"


def _llama3(digits: int) -> str:
    words = rf"(?i:{_CONTRACTIONS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"


# A GGUF names its way of splitting text into words, and does not store it.
_LLAMA3_NAMES = "llama3", "llama-v3", "llama-bpe"
_SPLITS = {
    "default": [r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
    "qwen2": [_llama3(1)],
    **{name: [_GPT2] for name in ("gpt-2", "mpt", "olmo")},
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "starcoder", "refact")},
    **{name: [_llama3(3)] for name in _LLAMA3_NAMES},
}
_CONTROL, _USER_DEFINED = 3, 4
_TURN_ENDS = "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<|endoftext|>"


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    template: str | None
    special: Mapping[str, str]
    """The text of `bos_token` and `eos_token`, for the template."""
    stops: frozenset[int]
    opening: Sequence[int] = ()
    """What goes before a raw prompt, where the tokenizer does not add it."""

    @classmethod
    def from_folder(cls, path: Path) -> Self:
        """`path` is the folder, or a weight file in it."""
        folder = path if path.is_dir() else path.parent

        def settings(name: str) -> Any:
            return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        config, jinja = settings("tokenizer_config.json"), folder / "chat_template.jinja"
        template = jinja.read_text("utf-8") if jinja.exists() else config.get("chat_template")
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}.get("default")
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name in ("bos_token", "eos_token")
            if (token := config.get(name))
        }
        stops = (settings("config.json") | settings("generation_config.json")).get("eos_token_id")
        stops = stops if isinstance(stops, list) else [stops]
        return cls(tokenizer, template, special, frozenset(stops) - {None})

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> Self:
        fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        kind, split = fields.get("model"), fields.get("pre", "default")
        if kind != "gpt2" or split not in _SPLITS:
            raise ValueError(
                f"this GGUF's vocabulary is {kind!r}, split as {split!r}. The example reads "
                f"byte-level BPE ('gpt2'), split as one of: {', '.join(_SPLITS)}"
            )
        tokens = fields["tokens"]
        ids = {token: at for at, token in enumerate(tokens)}
        merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
        is_llama3 = split in _LLAMA3_NAMES
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=is_llama3))
        patterns = [splitters.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
        to_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = splitters.Sequence([*patterns, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(
            [
                AddedToken(token, normalized=False, special=role == _CONTROL)
                for token, role in zip(tokens, fields.get("token_type", ()), strict=False)
                if role in (_CONTROL, _USER_DEFINED)
            ]
        )
        roles = "bos", "eos", "eot"
        named = {role: fields[key] for role in roles if (key := f"{role}_token_id") in fields}
        special = {f"{role}_token": tokens[at] for role, at in named.items()}
        stops = {at for role, at in named.items() if role != "bos"}
        stops |= {ids[token] for token in _TURN_ENDS if token in ids}
        opening = [named["bos"]] if fields.get("add_bos_token", is_llama3) else []
        template = metadata.get("tokenizer.chat_template")
        return cls(tokenizer, template, special, frozenset(stops), opening)

    def encode(self, text: str) -> list[int]:
        """A raw prompt, which may spell control tokens."""
        return [*self.opening, *token_ids(self.tokenizer, _checked(text))]

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """Only the template makes control tokens. What a message spells stays text."""
        controls = self.controls
        if not any(controls.find(message["content"]) for message in messages):
            return token_ids(self.tokenizer, self._render(messages), add_special_tokens=False)
        hidden = [{**each, "content": controls.hide(each["content"])} for each in messages]
        return controls.encode(self._render(hidden))

    def decoder(self, prompt: Sequence[int] = ()) -> Callable[[int], str]:
        """A function that gives the text of each new token, or "" until a letter is complete."""
        stream = decoders.DecodeStream(list(prompt), skip_special_tokens=True)
        return lambda token: stream.step(self.tokenizer, token) or ""

    @cached_property
    def controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    def _render(self, messages: Sequence[Mapping[str, str]]) -> str:
        try:
            text = self._compiled.render(
                self.special, messages=messages, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ValueError(f"this model's chat template failed: {error}") from error
        return _checked(text)

    @cached_property
    def _compiled(self) -> Template:
        if self.template is None:
            raise ValueError("this model has no chat template, so it takes raw prompts only")
        # A template comes with the model, so it runs in a sandbox.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        helpers = {"raise_exception": _refuse, "strftime_now": lambda f: datetime.now().strftime(f)}
        return jinja.from_string(self.template, helpers)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds {text[error.start]!r}, which is not UTF-8") from None
    return text


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
