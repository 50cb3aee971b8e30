from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pypto_serving import InvalidRequestError, SamplingParams
from pypto_serving.core.request import NewRequest
from support.scripted import scripted_engine, solo_tokens


def new_request(request_id, length, max_tokens, **fields):
    prompt = [(request_id * 31 + index) % 256 for index in range(length)]
    return NewRequest(request_id, prompt, SamplingParams(max_tokens=max_tokens), **fields)


def drain(engine):
    tokens, reasons = defaultdict(list), {}
    for _ in range(5000):
        for output in engine.step():
            assert output.request_id not in reasons
            tokens[output.request_id] += output.token_ids
            if output.finish_reason:
                reasons[output.request_id] = output.finish_reason
        engine.audit()
        if not engine.has_work:
            assert engine.pool.num_free == engine.pool.num_pages
            return tokens, reasons
    raise AssertionError("the engine never finished")


@given(
    sizes=st.lists(st.tuples(st.integers(1, 23), st.integers(1, 30)), min_size=1, max_size=8),
    options=st.fixed_dictionaries(
        dict(
            num_kv_pages=st.integers(6, 12),
            max_num_batched_tokens=st.integers(1, 20),
            max_num_seqs=st.integers(1, 5),
            long_prefill_token_threshold=st.integers(0, 6),
            steps_in_flight=st.integers(1, 2),
        )
    ),
)
def test_every_request_gets_its_solo_tokens_within_the_limits(sizes, options):
    engine, executor = scripted_engine(max_model_len=24, **options)
    requests = [new_request(index, *size) for index, size in enumerate(sizes)]
    for request in requests:
        engine.add(request)
    tokens, _ = drain(engine)
    for request, (length, max_tokens) in zip(requests, sizes, strict=True):
        assert tokens[request.request_id] == solo_tokens(request.prompt_token_ids, min(max_tokens, 24 - length))
    for plan in executor.plans:
        counts = [count for _, count in plan]
        assert len(counts) <= options["max_num_seqs"]
        assert sum(counts) <= options["max_num_batched_tokens"]
        assert 1 <= min(counts) <= max(counts) <= (options["long_prefill_token_threshold"] or 20)


def test_a_decode_rides_with_each_chunk_of_a_long_prompt():
    engine, executor = scripted_engine(max_num_batched_tokens=8)
    engine.add(new_request(0, 2, 9))
    engine.add(new_request(1, 20, 1))
    drain(engine)
    assert executor.plans[:3] == [[(0, 2), (0, 6)], [(2, 1), (6, 7)], [(3, 1), (13, 7)]]


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_preemption_lets_the_oldest_finish_first(steps_in_flight):
    engine, _ = scripted_engine(num_kv_pages=6, steps_in_flight=steps_in_flight)
    requests = [new_request(index, 4, 16) for index in range(3)]
    for request in requests:
        engine.add(request)
    tokens, reasons = drain(engine)
    assert engine.stats.preemptions > 0
    assert list(reasons) == [0, 1, 2]
    assert [tokens[index] for index in range(3)] == [solo_tokens(request.prompt_token_ids, 16) for request in requests]


@pytest.mark.parametrize(("steps_in_flight", "tokens_after_one_step"), [(1, 1), (2, 0)])
def test_the_next_step_is_launched_before_a_token_is_awaited(steps_in_flight, tokens_after_one_step):
    engine, _ = scripted_engine(steps_in_flight=steps_in_flight)
    engine.add(new_request(0, 3, 5))
    assert len(engine.step()) == tokens_after_one_step


def test_nothing_follows_an_end_token_though_a_later_step_was_in_flight():
    engine, _ = scripted_engine()
    expected = solo_tokens(new_request(0, 5, 1).prompt_token_ids, 3)
    engine.add(new_request(0, 5, 50, end_token_ids=frozenset(expected[-1:])))
    assert drain(engine) == ({0: expected}, {0: "stop"})


@pytest.mark.parametrize("steps_before", [0, 1, 5], ids=["queued", "prefilling", "decoding"])
def test_an_abort_gives_a_final_output_and_frees_the_pages(steps_before):
    engine, _ = scripted_engine(max_num_batched_tokens=8)
    engine.add(new_request(0, 20, 100))
    for _ in range(steps_before):
        engine.step()
    engine.abort(0)
    engine.abort(0)
    assert drain(engine)[1] == {0: "abort"}


def test_a_prompt_needs_room_for_one_new_token():
    engine, _ = scripted_engine(max_model_len=32)
    for length in (32, 40):
        with pytest.raises(InvalidRequestError, match=f"has {length} tokens.* is 32 tokens"):
            engine.add(new_request(0, length, None))
    engine.add(new_request(0, 31, None))
    tokens, reasons = drain(engine)
    assert (len(tokens[0]), reasons[0]) == (1, "length")
