"""Each program with the tiles and panels that it serves Qwen3-14B with. A case takes up to 10 GB."""

import pytest
import torch

from support.kernel_rig import QWEN3, TOLERANCE, W8A8_TOLERANCE, Rig, make_device, row_error

pytestmark = pytest.mark.slow

WIDTH = QWEN3 | dict(hidden_size=5120, max_position_embeddings=40_960)
LAYER = WIDTH | dict(intermediate_size=17_408, num_attention_heads=40, num_key_value_heads=8, head_dim=128)
STEPS = {
    "long4": [(8300, 1)],
    "decode4": [(1100, 1), (5, 2)],
    "decode16": [(1030, 1), (127, 4)],
    "decode64": [(3, 6)] * 3,
    "prefill": [(600, 40), (130, 1)],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "w8a8"])
def test_a_layer(platform, quantized, name):
    rig, spans = Rig(make_device(platform), LAYER, 128, quantized), STEPS[name]
    assert rig.program_for(spans).name == name
    errors = rig.run_layer(spans)
    print(errors)
    errors.assert_small(W8A8_TOLERANCE if quantized else TOLERANCE)


@pytest.mark.parametrize("vocab", [25_003, 151_936], ids=["four-panels", "whole-vocabulary"])
def test_the_head(platform, vocab):
    rig = Rig(make_device(platform), WIDTH | dict(vocab_size=vocab, tie_word_embeddings=True), 128)
    hidden = torch.randn(3, 5120, generator=torch.Generator().manual_seed(0))
    prediction = rig.kernels.predict(rig.device.upload(hidden), rig.device.upload(torch.arange(3, dtype=torch.int32)))
    logits = rig.fetch(prediction.logits)
    assert row_error(logits, rig.reference.logits(hidden)) < TOLERANCE
    assert rig.fetch(prediction.greedy).tolist() == logits.argmax(-1).tolist()
    assert torch.equal(rig.fetch(prediction.candidates.logits), logits.topk(64).values)
