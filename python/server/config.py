"""The table of HTTP server options."""

import re
from dataclasses import dataclass
from typing import Literal

from pypto_serving.core.errors import ConfigError
from pypto_serving.core.options import check_options, option


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    served_model_name: str | None = option(None, "The model's name in the API. Default: --model.", metavar="NAME")
    host: str = option("127.0.0.1", "The address to listen on.", metavar="ADDRESS")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", at_least=0, at_most=65535)
    metrics_prefix: str = option("pypto", "Starts each metric's name; `vllm` fits its dashboards.", metavar="NAME")
    log_level: Literal["debug", "info", "warning", "error"] = option("info", "The least severe lines to log.")

    def __post_init__(self) -> None:
        check_options(self)
        if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*:?", self.metrics_prefix):
            raise ConfigError(f"--metrics-prefix must be letters, digits and underscores, not {self.metrics_prefix!r}.")
