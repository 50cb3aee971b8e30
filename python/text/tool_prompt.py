"""Tools for a template that has no `<tool_call>` format: they are written into ordinary turns."""

import json
from collections.abc import Sequence
from typing import Any

from pypto_serving.text.reply_parser import CALL_CLOSE, CALL_OPEN

_INSTRUCTIONS = f"""These functions are available, one on each line:
%s

To call one, write exactly:
{CALL_OPEN}
{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}
{CALL_CLOSE}"""


def spell_out_tools(messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if index and messages[index - 1]["role"] == "tool":
                turns[-1]["content"] += "\n" + result
            else:
                turns.append({"role": "user", "content": result})
        else:
            turn = dict(message)
            pieces = [turn["content"], *(_call_text(call["function"]) for call in turn.pop("tool_calls", ()))]
            turns.append(turn | {"content": "\n".join(filter(None, pieces))})
    if tools:
        instructions = _INSTRUCTIONS % "\n".join(_to_json(tool["function"]) for tool in tools)
        system = turns.pop(0)["content"] + "\n\n" if turns[0]["role"] == "system" else ""
        turns.insert(0, {"role": "system", "content": system + instructions})
    return turns


def _call_text(function: dict[str, Any]) -> str:
    return f"{CALL_OPEN}\n{_to_json(function)}\n{CALL_CLOSE}"


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
