"""The request bodies that the OpenAI routes accept."""

import json
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pypto_serving.core.errors import InvalidRequestError
from pypto_serving.core.sampling import SamplingParams


class Body(BaseModel):
    """Null means absent. Fields that we do not know are ignored, as clients send many that change nothing."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    # Fields that would change the answer, with the values at which they do not.
    unsupported: ClassVar[dict[str, list[Any]]] = {
        "n": [1],
        "best_of": [1],
        "presence_penalty": [0],
        "frequency_penalty": [0],
        "logit_bias": [{}],
        "logprobs": [False],
        "top_logprobs": [0],
        "echo": [False],
        "suffix": [""],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "response_format": [{"type": "text"}],
    }

    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] = []
    ignore_eos: bool = False
    priority: int = 0
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    def sampling_params(self) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported and value not in self.unsupported[name]:
                raise InvalidRequestError(f"{name} is not supported.", name, "unsupported_parameter")
        return SamplingParams(
            max_tokens=self.token_limit(),
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=self.stop or (),
            ignore_eos=self.ignore_eos,
            priority=self.priority,
            cache_salt=self.cache_salt,
        )

    def token_limit(self) -> int | None:
        return self.max_tokens


class CompletionBody(GenerationBody):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: int = 16  # OpenAI's default on this route


class ChatBody(GenerationBody):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class ResetBody(Body):
    force: bool = False


BodyT = TypeVar("BodyT", bound=Body)


def parse_body(raw: bytes, kind: type[BodyT]) -> BodyT:
    try:
        data = json.loads(raw)  # given bytes, it detects the encoding and skips a byte-order mark
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from error
    if not isinstance(data, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise InvalidRequestError(f"{param or 'The body'}: {first['msg']}.", param) from error
