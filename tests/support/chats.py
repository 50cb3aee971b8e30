"""Asking for a chat both whole and streamed, which must agree and be valid for the openai client's types."""

from types import SimpleNamespace

from openai.types.chat import ChatCompletion, ChatCompletionChunk

HI = [{"role": "user", "content": "Hi"}]


def chat(server, **fields):
    """The choices, each with content, reasoning, calls, finish, logprobs and the request's usage."""
    body = {"messages": HI, "seed": 0} | fields
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 200, response.text
    whole = ChatCompletion.model_validate(response.json())
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    *events, _ = filter(None, server.http.post("/v1/chat/completions", json=streamed).text.splitlines())
    chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert [choice.index for choice in whole.choices] == list(range(len(whole.choices)))

    results = []
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        message, deltas = choice.message, [part.delta for part in parts]
        for name in ("content", "reasoning", "reasoning_content"):
            assert "".join(getattr(delta, name, None) or "" for delta in deltas) == (getattr(message, name, "") or "")
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        calls = []
        for piece in (piece for delta in deltas for piece in delta.tool_calls or ()):
            if piece.id:
                calls.append((piece.function.name, ""))
            calls[piece.index] = (calls[piece.index][0], calls[piece.index][1] + piece.function.arguments)
        assert calls == [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        logprobs = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert [entry.bytes for entry in logprobs] == [entry.bytes for entry in getattr(choice.logprobs, "content", ())]
        results.append(
            SimpleNamespace(
                content=message.content,
                reasoning=getattr(message, "reasoning_content", None),
                calls=calls,
                finish=choice.finish_reason,
                logprobs=logprobs,
                usage=whole.usage,
            )
        )
    return results


def refusal(server, route="/v1/chat/completions", status=400, **fields):
    response = server.http.post(route, json={"messages": HI, "stream": True} | fields)
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]
