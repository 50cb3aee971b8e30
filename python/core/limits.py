"""The most that one request may hold. Each is well above real use; docs/security.md lists them."""

from pypto_serving.core.errors import InvalidRequestError

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 256
MAX_TOKEN_LIST = 4096  # logit_bias and stop_token_ids
MAX_DETOKENIZED = 1 << 18
MAX_LOGPROBS = 20
MAX_GRAMMAR_LENGTH = 256 << 10  # characters of schemas, regex or choices


def check_count(param: str, count: int, limit: int, unit: str = "entries") -> None:
    if count > limit:
        raise InvalidRequestError(f"{param} has {count} {unit}; the limit is {limit}.", param, "limit_exceeded")
