"""An executor with no model. Its tokens depend on what the pages hold, so a wrong page gives a wrong token."""

import zlib

from pypto_serving.core.config import EngineConfig
from pypto_serving.core.engine import Engine
from pypto_serving.core.executor import MemoryUsage, ModelFacts, StepLimits
from pypto_serving.core.registration import register_model

VOCAB_SIZE = 320
MB = 1_000_000


def next_token(context):
    return zlib.crc32(repr(list(context)).encode()) % 256


def solo_tokens(prompt, count):
    token_ids = list(prompt)
    for _ in range(count):
        token_ids.append(next_token(token_ids))
    return token_ids[len(prompt) :]


class ScriptedStep:
    def __init__(self, tokens):
        self.tokens = tokens

    def sample(self):
        pass

    def done(self):
        return False  # like a card, so that the engine plans ahead

    def result(self):
        return self.tokens


class ScriptedExecutor:
    description = "a script"

    def __init__(self, config, choose=next_token, usage=None, most_pages=None, max_positions=512):
        max_tokens = config.max_num_batched_tokens or 64
        self.limits = StepLimits(config.block_size or 4, max_tokens, min(config.max_num_seqs or 8, max_tokens))
        self.facts = ModelFacts(VOCAB_SIZE, max_positions, weight_bytes=60 * MB, page_bytes=MB, max_pages=1 << 20)
        self.usage = usage or MemoryUsage(total=1000 * MB, free=900 * MB, held=100 * MB, peak=100 * MB)
        self.choose = choose
        self.most_pages = most_pages
        self.calls = []
        self.plans = []
        self.slots = None
        self.last_tokens = []

    def read_memory(self):
        return self.usage

    def load_weights(self):
        self.calls.append("load")

    def compile(self):
        self.calls.append("compile")

    def profile(self, widest, deepest):
        self.calls.append("profile")
        return self.usage

    def allocate_pages(self, count):
        self.calls.append(count)
        if self.most_pages is not None and count > self.most_pages:
            raise MemoryError("out of memory")
        self.slots = [[None] * self.limits.block_size for _ in range(count)]

    def launch(self, plan):
        self.plans.append([(chunk.start, len(chunk.token_ids)) for chunk in plan.chunks])
        size = self.limits.block_size
        for chunk in plan.chunks:
            for position, token_id in enumerate(chunk.token_ids, chunk.start):
                value = token_id if token_id >= 0 else self.last_tokens[~token_id]
                self.slots[chunk.pages[position // size]][position % size] = value
        self.last_tokens = [
            self.choose([self.slots[chunk.pages[at // size]][at % size] for at in range(chunk.end)])
            for chunk in plan.chunks
            if chunk.samples
        ]
        return ScriptedStep(self.last_tokens)

    def close(self):
        self.calls.append("close")
        self.slots = None


def scripted_engine(choose=next_token, **options):
    config = EngineConfig(model="scripted", **options)
    executor = ScriptedExecutor(config, choose)
    return Engine(config, executor, register_model(config, executor)), executor
