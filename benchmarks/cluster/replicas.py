"""Routing and throughput, on scripted executors that take 20 ms a step."""

import asyncio
import itertools
import random
import sys
import time
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import aiohttp

from pypto_serving.cli.bench.workload import Call, random_text
from pypto_serving.core.errors import EngineError
from rig import paced_server
from rig.servers import Server, running

CONTEXT, PAGE, REPLICAS = 4096, 16, 4
CONVERSATIONS, USERS, QUESTION, ANSWER = 128, 32, 240, 16
LEAST_HIT_RATIO, LEAST_SPEED_UP = 2.0, 3.6
WAVES, PROMPT, OUTPUT = 3, 200, 200
_GREEDY = {"temperature": 0, "ignore_eos": True}


def _serve(folder: Path, *flags: object) -> AbstractAsyncContextManager[Server]:
    command = [sys.executable, paced_server.__file__, "--model", folder, "--load-format", "dummy", "--swap-space", 0]
    return running([*command, "--block-size", PAGE, "--max-num-batched-tokens", 8192, "--max-step-ms", 0, *flags])


async def _hit_rate(server: Server, turns: int) -> float:
    """Each user holds one conversation after another, and pauses at random before each turn."""
    numbers, cached, prompted = iter(range(CONVERSATIONS)), 0, 0

    async def user(session: aiohttp.ClientSession) -> None:
        nonlocal cached, prompted
        for number in numbers:
            rng, messages = random.Random(f"{turns} {number}"), []
            for _ in range(turns):
                await asyncio.sleep(rng.uniform(0, 0.1))
                messages.append({"role": "user", "content": random_text(QUESTION, rng)})
                body = {"messages": messages, "max_tokens": ANSWER, "cache_salt": str(turns), **_GREEDY}
                async with session.post(server.url + "/v1/chat/completions", json=body) as response:
                    reply = await response.json()
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
                prompted += reply["usage"]["prompt_tokens"]
                cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(user(session) for _ in range(USERS)))
    return cached / prompted


async def routing(folder: Path) -> bool:
    print("| Turns | The caches hold | Round-robin | Prefix | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for turns, is_tight in itertools.product((4, 8), (True, False)):
        conversation_pages = turns * (QUESTION + ANSWER + 16) // PAGE
        num_pages = conversation_pages * (USERS // REPLICAS if is_tight else CONVERSATIONS)
        rates = []
        for policy in ("round-robin", "prefix"):
            async with _serve(
                folder, "--dp", REPLICAS, "--routing-policy", policy, "--num-kv-pages", num_pages
            ) as server:
                rates.append(await _hit_rate(server, turns))
        ratios.append(rates[1] / rates[0])
        holds = f"{USERS} whole conversations" if is_tight else "everything"
        print(f"| {turns} | {holds} | {rates[0]:.1%} | {rates[1]:.1%} | {ratios[-1]:.2f} |", flush=True)
    return min(ratios) >= LEAST_HIT_RATIO


async def _tokens_a_second(folder: Path, num_replicas: int, num_slots: int) -> float:
    """Twice as many streams as can run, so that no slot is ever empty. Half of each prompt is the same for all."""
    rng, streams = random.Random(0), num_replicas * num_slots
    shared = random_text(PROMPT // 2, rng)
    prompts = (shared + random_text(PROMPT // 2, rng) for _ in range(WAVES * streams))
    calls = [Call({"prompt": prompt, "max_tokens": OUTPUT, **_GREEDY}) for prompt in prompts]
    async with _serve(folder, "--dp", num_replicas, "--max-num-seqs", num_slots, "--num-kv-pages", 8192) as server:
        started = time.perf_counter()
        outcomes = await server.client.run(calls, 2 * streams)
        seconds = time.perf_counter() - started
    for outcome in outcomes:
        if outcome.error or outcome.output_tokens != OUTPUT:
            raise EngineError(f"A request gave {outcome.output_tokens} of {OUTPUT} tokens: {outcome.error}")
    return len(calls) * OUTPUT / seconds


async def throughput(folder: Path) -> bool:
    print("| Running on each | One replica, tok/s | Four, tok/s | Ratio |\n|---|---|---|---|")
    ratios = []
    for num_slots in (32, 128):
        one, four = [await _tokens_a_second(folder, count, num_slots) for count in (1, REPLICAS)]
        ratios.append(four / one)
        print(f"| {num_slots} | {one:,.0f} | {four:,.0f} | {ratios[-1]:.2f} |", flush=True)
    return min(ratios) >= LEAST_SPEED_UP
