"""A chat request's messages, tools and response format."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from treadle.server.fields import OR_STRING, Fields, Items, Schema, bad_field

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class TextPart(Fields):
    inert = frozenset({"prompt_cache_breakpoint", "cache_control", "id", "index", "annotations"})

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _other_forms_of_text(cls, given: Any) -> Any:
        match given:
            case str(text) | {"type": "refusal", "refusal": str(text)}:
                return {"type": "text", "text": text}
        return given


class Message(Fields):
    """Clients send earlier replies back whole. Their other fields are for the template to read."""

    model_config = ConfigDict(extra="allow")
    neutral: ClassVar[dict[str, Any]] = {"function_call": None, "audio": None}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[TextPart], OR_STRING] | None = None
    refusal: str | None = None

    def call_arguments(self) -> Iterator[str]:
        """The JSON texts in its tool calls."""
        calls = (self.model_extra or {}).get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(text)}} | {"arguments": str(text)}:
                    yield text

    def plain(self) -> dict[str, Any]:
        content: Any = self.content or self.refusal
        if isinstance(content, list):
            content = [{"type": "text", "text": part.text} for part in content]
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": content, **(self.model_extra or {})}


class Function(Fields):
    name: str
    description: str = ""
    parameters: Schema = Field({})
    strict: bool = False


class Tool(Fields):
    inert = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function

    def plain(self) -> dict[str, Any]:
        """Some templates fail on a function that lacks a description or parameters."""
        function = self.function
        fields = {
            "name": function.name,
            "description": function.description,
            "parameters": function.parameters or _NO_PARAMETERS,
        }
        strict = {"strict": True} if function.strict else {}
        return {"type": "function", "function": fields | strict}


class FunctionName(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Fields):
    inert = frozenset({"name", "description", "strict"})  # A schema is always enforced.

    schema_: Schema = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise bad_field("json_schema", 'give this with the type "json_schema", and only then')
        return self

    def enforced(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None
