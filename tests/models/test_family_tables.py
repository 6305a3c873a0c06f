"""The manual's tables of families come from the code. Run this file as a script to rewrite them."""

import re
from pathlib import Path
from types import NoneType
from typing import Literal

import pytest

from treadle.models import Decoder, EncoderNetwork
from treadle.models.family import BUILT_IN, find_family
from treadle.models.gguf_settings import ARCHITECTURES

DOCS = Path(__file__).parents[2] / "docs"
TABLE = re.compile(r"^\| `model_type` \|.*\n(\|.*\n)*", re.MULTILINE)
CONVERTED_AS = {"mistral": "llama", "mixtral": "llama", "gemma3": "gemma3_text"}
"""llama.cpp's converter gives these the architecture of another family."""


def can_vary(annotation):
    """Some keys are declared only to refuse any value but the default."""
    return annotation not in (NoneType, Literal[False], Literal[False] | None)


def keys(family):
    fields = family.settings.model_fields.items()
    return [field.alias or name for name, field in fields if can_vary(field.annotation)]


def code(words):
    return f"`{' '.join(words)}`" if words else ""


def rows(kind, first):
    """Each family, and the keys that it has beyond those of the first."""
    usual = keys(find_family(first, "test"))
    families = [each for each in BUILT_IN if issubclass(each.network, kind)]
    for family in sorted(families, key=lambda each: (each.model_type != first, each.model_type)):
        yield family.model_type, code([key for key in keys(family) if key not in usual])


def table(*rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])


def decoders():
    in_gguf = {kind.model_type: name for name, kind in ARCHITECTURES.items()}
    return table(
        ("`model_type`", "In GGUF", "Settings that Llama lacks"),
        *(
            (f"`{name}`", f"`{in_gguf[CONVERTED_AS.get(name, name)]}`", own)
            for name, own in rows(Decoder, "llama")
        ),
    )


def encoders():
    return table(
        ("`model_type`", "Settings that BERT lacks"),
        *((f"`{name}`", own) for name, own in rows(EncoderNetwork, "bert")),
    )


PAGES = {"families.md": decoders, "encoders.md": encoders}


@pytest.mark.parametrize("page", PAGES)
def test_the_table_of_families_follows_the_code(page):
    found = TABLE.search((DOCS / page).read_text("utf-8"))
    assert found[0] == PAGES[page](), "Run python tests/models/test_family_tables.py"


if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / page).write_text(TABLE.sub(make(), (DOCS / page).read_text("utf-8")), "utf-8")
