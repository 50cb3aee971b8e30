"""What an engine counts."""

from collections.abc import Mapping

import msgspec


class EngineStats(msgspec.Struct, array_like=True):
    """Three gauges, then totals since start-up."""

    num_running: int = 0
    num_waiting: int = 0
    kv_usage: float = 0.0

    preemptions: int = 0
    swap_out_pages: int = 0
    swap_in_pages: int = 0
    queried_tokens: int = 0
    hit_tokens: dict[str, int] = msgspec.field(default_factory=lambda: {"device": 0, "host": 0, "disk": 0})
    restore_waits: int = 0
    restore_wait_seconds: float = 0.0
    restore_timeouts: int = 0
    computed_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0

    def count_lookup(self, num_tokens: int, hit_tokens: Mapping[str, int]) -> None:
        self.queried_tokens += num_tokens
        for tier, count in hit_tokens.items():
            self.hit_tokens[tier] += count
