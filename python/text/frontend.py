"""The text side of one model: prompts and chats in, choices ready for the engine out."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pypto_serving.core.errors import InvalidRequestError
from pypto_serving.core.model_folder import read_json
from pypto_serving.core.registration import Registration
from pypto_serving.core.request import NewRequest, check_prompt
from pypto_serving.core.sampling import SamplingParams
from pypto_serving.text.chat_template import ChatTemplate, special_token_names
from pypto_serving.text.choice import Choice
from pypto_serving.text.conversation import Message, encode_conversation
from pypto_serving.text.generation_defaults import GenerationDefaults
from pypto_serving.text.tokenizer import Tokenizer

Prompt = str | Sequence[int]
Prompts = Prompt | Sequence[Prompt]


class TextFiles:
    """Read apart from the weights, so that a fault in them is reported without waiting for a long load."""

    def __init__(self, folder: Path) -> None:
        read_json(folder / "config.json")  # its absence is the clearest sign of a wrong folder
        self.tokenizer = Tokenizer(folder)
        settings = read_json(folder / "tokenizer_config.json", required=False)
        self.template = ChatTemplate.find(folder, settings)
        eos_token = special_token_names(settings).get("eos_token")
        self.defaults = GenerationDefaults.read(folder, self.tokenizer.token_id(eos_token) if eos_token else None)


class Frontend:
    def __init__(self, files: TextFiles, registration: Registration) -> None:
        self.files = files
        self.registration = registration
        self._request_ids = itertools.count()

    def prepare(self, prompts: Prompts, params: SamplingParams | None) -> list[Choice]:
        """A choice for each prompt; if any prompt is refused, none runs."""
        return [
            self._choice(index, self._encode(prompt), params, "prompt") for index, prompt in enumerate(_listed(prompts))
        ]

    def prepare_chat(
        self, messages: Sequence[Message], params: SamplingParams | None, template_kwargs: Mapping[str, Any] | None
    ) -> list[Choice]:
        if self.files.template is None:
            raise InvalidRequestError("This model has no chat template; send it plain prompts instead.", "messages")
        token_ids = encode_conversation(self.files.tokenizer, self.files.template, messages, template_kwargs or {})
        return [self._choice(0, token_ids, params, "messages")]

    def _encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.files.tokenizer.encode(prompt)
        try:
            return list(map(operator.index, prompt))
        except TypeError:
            raise InvalidRequestError("A prompt must be text or a list of token ids.", "prompt") from None

    def _choice(self, index: int, token_ids: list[int], params: SamplingParams | None, param: str) -> Choice:
        check_prompt(token_ids, self.registration.max_model_len, self.registration.vocab_size, param)
        defaults = self.files.defaults
        params = defaults.fill(params or SamplingParams())
        params = replace(
            params, max_tokens=params.max_tokens and min(params.max_tokens, self.registration.max_model_len)
        )
        ends = frozenset[int]() if params.ignore_eos else defaults.end_token_ids
        return Choice(index, NewRequest(next(self._request_ids), token_ids, params, ends), self.files.tokenizer)


def _listed(prompts: Any) -> Sequence[Prompt]:
    several = isinstance(prompts, list | tuple) and not (prompts and hasattr(type(prompts[0]), "__int__"))
    return prompts if several else [prompts]
