"""Time to first token for a long history: recomputed, and restored. Usage: python benchmarks/restore.py [MODEL]"""

import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from pypto_serving import LLM, SamplingParams

HISTORY_TOKENS, ROUNDS = 4000, 3


def first_token_seconds(llm, prompt, expect_cached):
    started = time.perf_counter()
    (reply,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=1))
    elapsed = time.perf_counter() - started
    assert (reply.num_cached_tokens > 0.99 * len(prompt)) == expect_cached
    return elapsed


def drop_from_file_cache(folder):
    for path in Path(folder).iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(model, seed):
    history, other = ([*random.Random(2 * seed + each).choices(range(100, 30000), k=HISTORY_TOKENS)] for each in (0, 1))
    options = dict(backend="cpu", max_model_len=4016, block_size=16, num_kv_pages=251, swap_space=4)
    with LLM(model, **options) as llm:  # the pool holds one history, so each evicts the other
        recomputed = first_token_seconds(llm, history, expect_cached=False)
        first_token_seconds(llm, other, expect_cached=False)
        from_host = first_token_seconds(llm, history, expect_cached=True)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        with LLM(model, kv_offload_dir=folder, **options) as llm:
            first_token_seconds(llm, history, expect_cached=False)
        drop_from_file_cache(folder)
        with LLM(model, kv_offload_dir=folder, **options) as llm:
            return recomputed, from_host, first_token_seconds(llm, history, expect_cached=True)


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    times = [statistics.median(each) for each in zip(*(one_round(model, seed) for seed in range(ROUNDS)), strict=True)]
    for name, seconds in zip(("recomputed", "from the host", "from disk"), times, strict=True):
        print(f"{name:14} {seconds:6.2f} s  {times[0] / seconds:5.1f}x")
