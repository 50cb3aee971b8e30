"""The tiled graphs compute what the graphs as written do. Partly filled tiles are where they tend not to."""

import pytest
import torch

from support.kernel_rig import LLAMA, QWEN3, Rig, make_device

pytestmark = pytest.mark.sim

# Wide enough that every operation is split into several tiles, with a ragged last one.
WIDE_QWEN3 = QWEN3 | dict(hidden_size=640, intermediate_size=784, head_dim=128, vocab_size=1200)


def checking_rig(settings, page):
    from pypto_lib.interpreter import CHECKED_PASSES

    return Rig(make_device("a2a3sim", check_passes=CHECKED_PASSES), settings, page)


@pytest.mark.parametrize(("settings", "page"), [(WIDE_QWEN3, 128), (LLAMA, 16)], ids=["qwen3", "llama"])
@pytest.mark.parametrize(
    "spans", [[(0, 1), (127, 1), (1030, 1)], [(0, 5), (500, 140), (64, 1)]], ids=["decode", "prefill"]
)
def test_embedding_and_layers(settings, page, spans):
    checking_rig(settings, page).run_layer(spans).assert_small()


def test_head():
    rig = checking_rig(WIDE_QWEN3, 128)
    hidden = torch.randn(30, 640, generator=torch.Generator().manual_seed(0))
    prediction = rig.kernels.predict(hidden, torch.arange(19, dtype=torch.int32))
    assert prediction.greedy.tolist() == prediction.logits.argmax(-1).tolist()
