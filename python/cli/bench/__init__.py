"""`pypto-serve bench`: load for any OpenAI-style server, and what it did to the latencies."""

from pypto_serving.cli.bench.command import main

__all__ = ["main"]
