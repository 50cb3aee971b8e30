"""What a model's files say about sampling and about where a reply ends."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pypto_serving.core.errors import InvalidRequestError, StartupError
from pypto_serving.core.model_folder import read_json
from pypto_serving.core.sampling import SamplingParams

_SAMPLING_KEYS = ("temperature", "top_p", "top_k")


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    end_token_ids: frozenset[int]

    @classmethod
    def read(cls, folder: Path, tokenizer_eos: int | None) -> "GenerationDefaults":
        path = folder / "generation_config.json"
        settings = read_json(path, required=False)
        sampling = {key: settings[key] for key in _SAMPLING_KEYS if settings.get(key) is not None}
        if settings.get("do_sample") is False:
            sampling["temperature"] = 0.0
        try:
            SamplingParams(**sampling)
        except InvalidRequestError as error:
            raise StartupError(f"{path}: {error}") from error
        # Each of the three files can name an end token that the others omit.
        ends = {*_end_tokens(path), *_end_tokens(folder / "config.json"), tokenizer_eos}
        return cls(sampling, frozenset(token_id for token_id in ends if token_id is not None))

    def fill(self, params: SamplingParams) -> SamplingParams:
        return replace(params, **{key: value for key, value in self.sampling.items() if getattr(params, key) is None})


def _end_tokens(path: Path) -> Iterable[int | None]:
    named = read_json(path, required=False).get("eos_token_id")
    token_ids = named if isinstance(named, list) else [named]
    if not all(token_id is None or type(token_id) is int for token_id in token_ids):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them.")
    return token_ids
