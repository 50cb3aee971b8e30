"""From OpenAI-style messages to a prompt's token ids."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from pypto_serving.core.errors import InvalidRequestError
from pypto_serving.text.chat_template import ChatTemplate
from pypto_serving.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# What we pass to the template ourselves, and what transformers would take as an order about tokenising.
_RESERVED_KWARGS = frozenset(
    {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "conversation"}
    | {"tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs"}
    | {"bos_token", "eos_token", "raise_exception", "strftime_now"}
)


def encode_conversation(
    tokenizer: Tokenizer, template: ChatTemplate, messages: Sequence[Message], template_kwargs: Mapping[str, Any]
) -> list[int]:
    """Only the template may write control tokens: one typed in a message is tokenised as ordinary text."""
    if reserved := sorted(_RESERVED_KWARGS.intersection(template_kwargs)):
        raise InvalidRequestError(f"chat_template_kwargs cannot set {reserved[0]!r}.", "chat_template_kwargs")
    if not messages:
        raise InvalidRequestError("messages must hold at least one message.", "messages")
    guard = secrets.token_hex(8)
    guarded = []
    for index, given in enumerate(messages):
        message = _normalise(given, f"messages[{index}]")
        # System and assistant text may use markup such as <think>, but never the tokens that delimit turns.
        trusted = message["role"] in ("system", "assistant")
        guarded.append(_guard(message, tokenizer.special_pattern if trusted else tokenizer.control_pattern, guard))
    variables = _guard(dict(template_kwargs), tokenizer.special_pattern, guard)
    text = template.render({**variables, "messages": guarded, "tools": None, "add_generation_prompt": True})
    return tokenizer.encode_guarded(text, guard)


def _normalise(message: Message, param: str) -> dict[str, Any]:
    """Templates drop, without a word, roles they do not know and content that is not a string."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequestError(f"{param}.role must be one of {', '.join(_ROLES)}.", f"{param}.role")
    present = {key: value for key, value in message.items() if value is not None}
    content = present.get("content", "" if role == "assistant" else None)
    return present | {"role": _ROLES[role], "content": _content_text(content, f"{param}.content")}


def _content_text(content: Any, param: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequestError(f"{param} must be text or a list of text parts.", param)
    texts = []
    for index, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise InvalidRequestError(f"{param}[{index}] is not a text part; this model reads only text.", param)
        texts.append(part[kind])
    return "\n".join(texts)


def _guard(value: Any, tokens: re.Pattern[str], guard: str) -> Any:
    """Put `guard` after the first character of each of `tokens`, in every string inside `value`."""
    if isinstance(value, str):
        return tokens.sub(lambda match: match[0][0] + guard + match[0][1:], value)
    if isinstance(value, Mapping):
        return {_guard(key, tokens, guard): _guard(item, tokens, guard) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_guard(item, tokens, guard) for item in value]
    return value
