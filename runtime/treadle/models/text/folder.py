"""A vocabulary from a Hugging Face checkpoint's files, read as transformers 5 reads them."""

from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from treadle.models.errors import ModelError
from treadle.models.source import Source
from treadle.models.text import pipelines
from treadle.models.text.classes import (
    AS_STORED,
    CLASSES,
    IMPOSED_CLASSES,
    USUAL_CLASSES,
    Settings,
    TokenizerClass,
)
from treadle.models.text.vocabulary import TURN_ENDS, Vocabulary

_TOKEN_NAMES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


def read_folder(source: Source) -> Vocabulary:
    config = _object(source, "config.json")
    settings = _settings(source)
    stored = _stored_pipeline(source)
    kind = _tokenizer_class(config, settings, stored)
    given = _special_tokens(settings, kind)
    named = {name: _spelling(token) for name, token in given.items()}

    pipeline = _pipeline(source, stored, kind, settings | named)
    _add_tokens(pipeline, _listed_tokens(source, settings, stored), given, settings)
    _frame(pipeline, stored, kind, settings, named)
    pipeline.encode_special_tokens = bool(settings.get("split_special_tokens"))

    stored_side = (stored.truncation or {}).get("direction") if stored else None
    usual_inputs = ["token_type_ids"] if kind and kind.has_type_ids else []
    return Vocabulary(
        pipeline,
        named_tokens=named,
        templates=_templates(source, settings),
        stop_ids=_stop_ids(source, config, pipeline, named),
        truncates_left=settings.get("truncation_side", stored_side) == "left",
        has_type_ids="token_type_ids" in settings.get("model_input_names", usual_inputs),
    )


def _object(source: Source, file: str) -> dict[str, Any]:
    content = source.json(file)
    if not isinstance(content, dict | None):
        raise ModelError(f"{file} must hold a JSON object. Download or save it again")
    return content or {}


def _settings(source: Source) -> dict[str, Any]:
    settings = _object(source, "tokenizer_config.json")
    if settings.get("fix_mistral_regex"):
        raise ModelError(
            "fix_mistral_regex in tokenizer_config.json is not implemented. "
            "Remove it if tokenizer.json already holds the fixed pattern"
        )
    if "added_tokens_decoder" in settings:
        return settings
    return settings | _object(source, "special_tokens_map.json")


def _stored_pipeline(source: Source) -> Tokenizer | None:
    text = source.text("tokenizer.json")
    try:
        return None if text is None else Tokenizer.from_str(text)
    except Exception as error:  # The library has no narrower class.
        raise ModelError(f"tokenizer.json is damaged: {error}. Download or save it again") from None


def _tokenizer_class(
    config: Settings, settings: Settings, stored: Tokenizer | None
) -> TokenizerClass | None:
    """None stands for tokenizer.json as it is."""
    model_type = config.get("model_type", "")
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    name = (name or USUAL_CLASSES.get(model_type, AS_STORED)).removesuffix("Fast")
    if stored is not None:
        name = IMPOSED_CLASSES.get(model_type, name)
    if name in (AS_STORED, "PreTrainedTokenizer", "PythonBackend"):
        return None
    if name not in CLASSES:
        raise ModelError(
            f"tokenizer_class {name!r} is not implemented. If tokenizer.json describes the whole "
            f"tokenizer, set tokenizer_class to {AS_STORED!r} in tokenizer_config.json"
        )
    kind = CLASSES[name]
    if stored is None:
        return kind
    # Some checkpoints name their architecture's class, though their vocabulary is of another kind.
    is_misnamed = name == "LlamaTokenizer" and isinstance(stored.decoder, decoders.ByteLevel)
    return None if is_misnamed or not isinstance(stored.model, kind.model) else kind


def _pipeline(
    source: Source, stored: Tokenizer | None, kind: TokenizerClass | None, settings: Settings
) -> Tokenizer:
    """A pipeline with no added tokens, padding or truncation."""
    pipeline = Tokenizer(stored.model if stored else _plain_model(source, kind))
    if kind is not None:
        if stored is not None and kind.model is models.Unigram:
            pipeline.normalizer = _character_map(stored)
        kind.set_steps(pipeline, settings)
    elif stored is not None:
        pipeline.normalizer = stored.normalizer
        pipeline.pre_tokenizer = stored.pre_tokenizer
        pipeline.decoder = stored.decoder
    if isinstance(pipeline.model, models.BPE):
        pipeline.model.dropout = None  # It is for training, and would make the ids random.
    return pipeline


def _plain_model(source: Source, kind: TokenizerClass | None) -> models.Model:
    """The vocabulary of a checkpoint that has no tokenizer.json."""
    model = kind.model if kind else None
    if model is models.WordPiece and (text := source.text("vocab.txt")):
        words = text.removesuffix("\n").split("\n")
        return models.WordPiece({word.rstrip(): at for at, word in enumerate(words)})
    if model is models.BPE and (ids := source.json("vocab.json")):
        if (text := source.text("merges.txt")) is None:
            raise ModelError("there is a vocab.json but no merges.txt. Download it too")
        lines = [line for line in text.split("\n") if line and not line.startswith("#version")]
        return models.BPE(ids, pipelines.parse_merges(lines))
    raise ModelError(
        "there is no tokenizer.json, nor a vocab.txt or vocab.json that fits the tokenizer_class. "
        "AutoTokenizer's save_pretrained writes a tokenizer.json, from a SentencePiece model too"
    )


def _character_map(stored: Tokenizer) -> normalizers.Normalizer | None:
    """SentencePiece's table of replacements, the one normalizer that a unigram class keeps."""
    normalizer = stored.normalizer
    steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)


def _special_tokens(settings: Settings, kind: TokenizerClass | None) -> dict[str, Any]:
    """The tokens that have a name. Each is its spelling, or a mapping with that and its flags."""
    extra = settings.get("extra_special_tokens")
    given = {**(kind.tokens if kind else {}), **settings, **(extra if type(extra) is dict else {})}
    names = [*_TOKEN_NAMES, *(name for name in given if name.endswith("_token"))]
    return {name: given[name] for name in names if isinstance(given.get(name), str | dict)}


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _added_token(token: str | Mapping[str, Any], **overrides: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {f: token[f] for f in _TOKEN_FLAGS if f in token}
    return AddedToken(_spelling(token), **(flags | overrides))


def _listed_tokens(
    source: Source, settings: Settings, stored: Tokenizer | None
) -> list[AddedToken]:
    """The added tokens that the files give ids to, in the order of those."""
    tokens = stored.get_added_tokens_decoder() if stored else {}
    if "added_tokens_decoder" in settings:
        listed = settings["added_tokens_decoder"]
        tokens |= {int(at): _added_token(token) for at, token in listed.items()}
    else:
        named = [settings.get(name) for name in _TOKEN_NAMES]
        special = {_spelling(token) for token in (*named, *_extra_tokens(settings)) if token}
        for token, at in _object(source, "added_tokens.json").items():
            tokens.setdefault(at, _added_token(token, special=token in special))
    return [tokens[at] for at in sorted(tokens)]


def _extra_tokens(settings: Settings) -> list[Any]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return extra if isinstance(extra, list) else []


def _add_tokens(
    pipeline: Tokenizer, listed: list[AddedToken], named: Mapping[str, Any], settings: Settings
) -> None:
    tokens = {token.content: token for token in listed}
    for token in *named.values(), *_extra_tokens(settings):
        tokens.setdefault(_spelling(token), _added_token(token, special=True))
    for token in named.values():
        tokens[_spelling(token)].special = True
    pipeline.add_tokens(list(tokens.values()))


def _frame(
    pipeline: Tokenizer,
    stored: Tokenizer | None,
    kind: TokenizerClass | None,
    settings: Settings,
    named: Mapping[str, str],
) -> None:
    def ids(names: list[str]) -> list[int]:
        found = [pipeline.token_to_id(named[name]) for name in names if name in named]
        return [token for token in found if token is not None]

    if kind is not None and kind.frame is not None:
        before, between, after = map(ids, kind.frame)
        pipelines.frame(pipeline, before, between, after, second_type=int(len(between) == 1))
    elif stored is not None:
        # Beside a tokenizer.json, transformers drops add_bos_token and add_eos_token.
        pipeline.post_processor = stored.post_processor
    else:
        bos = ids(["bos_token"]) if settings.get("add_bos_token") else []
        eos = ids(["eos_token"]) if settings.get("add_eos_token") else []
        pipelines.frame(pipeline, bos, eos + bos, eos, second_type=1)


def _templates(source: Source, settings: Settings) -> dict[str, str]:
    files = {
        "default": source.text("chat_template.jinja"),
        "tool_use": source.text("additional_chat_templates/tool_use.jinja"),
    }
    if any(files.values()):
        return {name: template for name, template in files.items() if template}
    # transformers saved a processor's template in a file of its own, which may be the only one.
    holder = settings if settings.get("chat_template") else _object(source, "chat_template.json")
    template = holder.get("chat_template") or {}
    if isinstance(template, list):
        return {each["name"]: each["template"] for each in template}
    return template if isinstance(template, dict) else {"default": template}


def _stop_ids(
    source: Source, config: Settings, pipeline: Tokenizer, named: Mapping[str, str]
) -> frozenset[int]:
    """The tokenizer may have end tokens that the settings leave out."""
    spellings = {*TURN_ENDS, named.get("eos_token")}
    added = pipeline.get_added_tokens_decoder()
    spelled = [at for at, token in added.items() if token.content in spellings]
    return frozenset([*_stated_ends(source, config), *spelled])


def _stated_ends(source: Source, config: Settings) -> list[int]:
    """The first `eos_token_id` that is set. Some checkpoints write -1 for none."""
    places = {
        "generation_config.json": _object(source, "generation_config.json"),
        "config.json": config,
        "the text_config of config.json": config.get("text_config") or {},
    }
    for place, settings in places.items():
        if (stated := settings.get("eos_token_id")) is None:
            continue
        ids = stated if isinstance(stated, list) else [stated]
        if any(type(token) is not int for token in ids):
            raise ModelError(
                f"eos_token_id in {place} is {stated!r}. Make it a token id, or a list of them"
            )
        return [token for token in ids if token >= 0]
    return []
