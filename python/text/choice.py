"""One reply on its way from token ids to text. Streamed and whole replies both come from here."""

import codecs

from pypto_serving.core.errors import EngineError
from pypto_serving.core.request import NewRequest, TokenOutput
from pypto_serving.text.results import Completion, Delta
from pypto_serving.text.scanner import Scanner
from pypto_serving.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Choice:
    def __init__(self, index: int, request: NewRequest, tokenizer: Tokenizer) -> None:
        self.index = index
        self.request = request
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.num_cached_tokens = 0
        self._tokenizer = tokenizer
        self._unspoken = tokenizer.special_ids | request.end_token_ids
        self._utf8 = _Utf8Decoder(errors="replace")
        self._stops = Scanner(request.params.stop)
        self._texts: list[str] = []

    def feed(self, output: TokenOutput) -> Delta:
        """A stop string finishes the choice before the engine does: the caller then aborts the request."""
        if output.finish_reason in ("abort", "error"):
            raise EngineError(output.error or "The request was aborted.")
        if output.first:
            self.num_cached_tokens = output.first.num_cached_tokens
        delta = Delta(self.index)
        for token_id in output.token_ids:
            delta.token_ids.append(token_id)
            if token_id not in self._unspoken:
                self._read(self._utf8.decode(self._tokenizer.token_bytes(token_id)), delta)
            if delta.finish_reason:
                break
        if output.finish_reason and not delta.finish_reason:
            self._read(self._utf8.decode(b"", final=True), delta)
            delta.text += self._stops.flush()
            delta.finish_reason = delta.finish_reason or output.finish_reason
        self.token_ids += delta.token_ids
        self._texts.append(delta.text)
        self.finish_reason = delta.finish_reason
        return delta

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            self.request.prompt_token_ids,
            "".join(self._texts),
            self.token_ids,
            self.finish_reason,
            self.num_cached_tokens,
        )

    def _read(self, text: str, delta: Delta) -> None:
        safe, stop, _ = self._stops.feed(text)
        delta.text += safe
        if stop is not None:
            delta.finish_reason = "stop"
