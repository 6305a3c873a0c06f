"""How the chat templates of the built-in families spell a tool call."""

import re
from typing import NamedTuple

_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'


class CallForm(NamedTuple):
    """Calls are `opener + call + closer`, with NAME and ARGUMENTS filled in."""

    opener: str
    """If it is empty, a call has no marker, and must begin the reply."""
    call: str = _CALL
    closer: str = ""
    is_list: bool = False
    """Whether a JSON list of calls stands in place of the one."""
    other_openers: tuple[str, ...] = ()
    """What its models also write."""

    @property
    def markers(self) -> set[str]:
        """Any of them may be a control token."""
        return {self.opener, self.closer, *self.other_openers, "[ARGS]", "[CALL_ID]"} - {""}


PLAIN = CallForm("")
"""For a forced call, where the template has no form."""
HERMES = CallForm("<tool_call>", f"\n{_CALL}\n", "</tool_call>")
"""Also Qwen's and Granite 4's. Qwen3-Coder has tags between the same markers."""
LLAMA = CallForm("", '{"name": "NAME", "parameters": ARGUMENTS}', other_openers=("<|python_tag|>",))
MISTRAL = CallForm("[TOOL_CALLS]", is_list=True)
MISTRAL_NAMED = CallForm("[TOOL_CALLS]", "NAME[ARGS]ARGUMENTS")
GRANITE = CallForm("<|tool_call|>", is_list=True, other_openers=("<tool_call>",))
PHI = CallForm("<|tool_call|>", _CALL, "<|/tool_call|>", True, other_openers=("functools", ""))

_SIGNS = {
    HERMES: [r'(?s)<tool_call>.{0,40}(\{\\?"name|<function=)'],
    MISTRAL_NAMED: [r"\[TOOL_CALLS\]", r"\[ARGS\]"],
    MISTRAL: [r"\[TOOL_CALLS\]"],
    PHI: [r"<\|tool\|>", r"<\|/tool\|>"],
    GRANITE: [r"<\|tool_call\|>"],
    LLAMA: [r"<\|start_header_id\|>", r'"parameters\\?":'],
}
"""Each form, and the patterns that are all found in a template that has it."""


def find_form(template: str) -> CallForm | None:
    for form, signs in _SIGNS.items():
        if all(re.search(sign, template) for sign in signs):
            return form
    return None
