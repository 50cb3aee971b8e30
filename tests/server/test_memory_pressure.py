from concurrent.futures import ThreadPoolExecutor

import pytest

from pypto_serving import LLM, SamplingParams
from support.checkpoints import SMOLLM2
from support.servers import running_server

TOPICS = ["rivers", "bread", "Mars", "chess", "bees", "trains", "music", "glass"]
TOPICS += ["tea", "snow", "whales", "maps", "clocks", "salt", "kites", "owls"]
PROMPTS = [f"{topic.title()}: here are the three things that everybody should know about {topic}." for topic in TOPICS]
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def solo_texts():
    params = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
    with LLM(SMOLLM2, backend="cpu", dtype="float32", enable_prefix_caching=False, max_model_len=64) as llm:
        return [llm.generate(prompt, params)[0].text for prompt in PROMPTS]


@pytest.mark.parametrize("swap_space", [0.1, 0])
def test_sixteen_requests_in_a_pool_for_three_get_their_solo_texts(solo_texts, swap_space):
    flags = ["--backend", "cpu", "--dtype", "float32", "--block-size", 8, "--num-kv-pages", 16, "--max-model-len", 64]
    with running_server(SMOLLM2, *flags, "--swap-space", swap_space) as server, ThreadPoolExecutor(16) as pool:
        settings = dict(model="m", temperature=0, max_tokens=NEW_TOKENS, extra_body={"ignore_eos": True})
        replies = pool.map(lambda prompt: server.openai.completions.create(prompt=prompt, **settings), PROMPTS)
        assert [reply.choices[0].text for reply in replies] == solo_texts
        metrics = server.metrics()
    print({name: value for name, value in metrics.items() if "swap" in name or "preempt" in name})
    assert metrics["pypto:num_preemptions_total"] > 0
    assert (
        (metrics["pypto:kv_swap_out_pages_total"] > 0)
        == (metrics["pypto:kv_swap_in_pages_total"] > 0)
        == bool(swap_space)
    )
    assert metrics["pypto:kv_cache_usage_perc"] == 0
