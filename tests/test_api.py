"""What `import pypto_serving` offers."""

import asyncio
import subprocess
import sys

import pytest

from pypto_serving import LLM, AsyncLLM, EngineError, InvalidRequestError, SamplingParams
from support.checkpoints import load_reference, reference_greedy

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def llm(tiny_qwen3):
    with LLM(tiny_qwen3, backend="cpu", dtype="float32") as llm:
        yield llm


def test_generate_takes_text_or_ids_and_keeps_their_order(llm, tiny_qwen3):
    completions = llm.generate(["a long prompt", [64, 65], "ab"], GREEDY)
    reference = load_reference(tiny_qwen3)
    assert all(each.token_ids == reference_greedy(reference, each.prompt_token_ids, 6) for each in completions)
    assert completions[1:] == [*llm.generate([64, 65], GREEDY), *llm.generate("ab", GREEDY)]
    assert llm.generate([]) == []


def test_chat_applies_the_template(llm):
    assert llm.chat(HI, GREEDY) == llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", GREEDY)


def test_a_refused_prompt_or_an_abandoned_stream_leaves_the_engine_usable(llm):
    expected = llm.generate("ab", GREEDY)
    with pytest.raises(InvalidRequestError):
        llm.generate(["fine", ""])
    stream = llm.stream("ab", GREEDY)
    next(stream)
    with pytest.raises(EngineError, match="unfinished"):
        llm.generate("ab")
    stream.close()
    assert llm.generate("ab", GREEDY) == expected


def test_async_llm_agrees_with_llm(llm):
    async def run():
        async with AsyncLLM(llm.config) as remote:
            results = await asyncio.gather(remote.generate("ab", GREEDY), remote.chat(HI, GREEDY))
            text = "".join([delta.text async for delta in remote.stream("ab", GREEDY)])
        with pytest.raises(EngineError, match="shut down"):
            await remote.generate("ab")
        return results, text

    expected = [llm.generate("ab", GREEDY), llm.chat(HI, GREEDY)]
    assert asyncio.run(run()) == (expected, expected[0][0].text)


def modules_after(code):
    program = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    return set(
        subprocess.run([sys.executable, "-I", "-c", program], capture_output=True, text=True, check=True).stdout.split()
    )


def test_importing_and_help_load_neither_torch_nor_pypto():
    modules = modules_after("from pypto_serving.cli.main import main; main(['--help'])")
    assert "pypto_serving.llm" in modules
    assert not modules & {"torch", "pypto"}


def test_the_cpu_path_never_loads_pypto(tiny_qwen3):
    modules = modules_after(f"import pypto_serving as p; p.LLM({str(tiny_qwen3)!r}, backend='cpu').generate('a')")
    assert "torch" in modules
    assert not modules & {"pypto", "pypto_lib"}


def test_greedy_output_is_the_same_cold_cached_and_in_a_batch(llm):
    prompt = "a prompt of more than two pages of sixteen tokens"
    replies = [*llm.generate(prompt, GREEDY), *llm.generate(prompt, GREEDY), *llm.generate([prompt] * 3, GREEDY)]
    assert [reply.num_cached_tokens for reply in replies] == [0, 48, 48, 48, 48]
    assert len({tuple(reply.token_ids) for reply in replies}) == 1
