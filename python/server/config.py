"""The table of HTTP server options."""

from dataclasses import dataclass
from typing import Literal

from pypto_serving.core.options import check_options, option


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    served_model_name: str | None = option(None, "The model's name in the API. Default: --model.", metavar="NAME")
    host: str = option("127.0.0.1", "The address to listen on.", metavar="ADDRESS")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", at_least=0, at_most=65535)
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "The least severe lines to log.")

    def __post_init__(self) -> None:
        check_options(self)
