"""Replies in the shapes of OpenAI's two completion routes."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Any, ClassVar

from pypto_serving.core.errors import EngineError
from pypto_serving.server.bodies import GenerationBody
from pypto_serving.server.errors import describe
from pypto_serving.text.choice import Choice
from pypto_serving.text.results import Completion, Delta

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, body: GenerationBody, choices: Sequence[Choice]) -> None:
        self.body = body
        self.choices = choices
        self._header = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": model}

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [self._choice(index, whole, self._whole_fields(whole)) for index, whole in enumerate(completions)]
        return {**self._header, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def events(self, deltas: AsyncGenerator[Delta, None]) -> AsyncGenerator[Json, None]:
        include_usage = self.body.stream_options.include_usage
        chunk = {**self._header, "object": self.chunk_object} | ({"usage": None} if include_usage else {})
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    for part, fields in self._delta_fields(delta):
                        yield {**chunk, "choices": [self._choice(delta.index, part, fields)]}
        except EngineError as error:  # the status line has gone, so the error travels as an event
            yield describe(error)[1]
            return
        if include_usage:
            yield {**chunk, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _whole_fields(self, completion: Completion) -> Json: ...

    @abstractmethod
    def _delta_fields(self, delta: Delta) -> Iterator[tuple[Delta, Json]]: ...

    def _choice(self, index: int, part: Completion | Delta, fields: Json) -> Json:
        choice = {"index": index, **fields, "logprobs": None, "finish_reason": part.finish_reason}
        return choice | {"token_ids": part.token_ids} if self.body.return_token_ids else choice

    def _usage(self) -> Json:
        prompt = sum(len(choice.request.prompt_token_ids) for choice in self.choices)
        completion = sum(len(choice.token_ids) for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.num_cached_tokens for choice in self.choices)},
        }


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _whole_fields(self, completion: Completion) -> Json:
        return {"text": completion.text}

    def _delta_fields(self, delta: Delta) -> Iterator[tuple[Delta, Json]]:
        yield delta, {"text": delta.text}


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, body: GenerationBody, choices: Sequence[Choice]) -> None:
        super().__init__(model, body, choices)
        self._opened: set[int] = set()

    def _whole_fields(self, completion: Completion) -> Json:
        return {"message": {"role": "assistant", "content": completion.text, "refusal": None}}

    def _delta_fields(self, delta: Delta) -> Iterator[tuple[Delta, Json]]:
        if delta.index not in self._opened:
            self._opened.add(delta.index)
            yield Delta(delta.index), {"delta": {"role": "assistant", "content": ""}}
        yield delta, {"delta": {"content": delta.text} if delta.text else {}}
