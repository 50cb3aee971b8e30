"""The shape that the kernels are tuned for, for tools that must run without the model's files."""

from pypto_serving.model.rope import Rope
from pypto_serving.model.shape import ModelShape

QWEN3_14B = ModelShape(
    num_layers=40,
    hidden_size=5120,
    mlp_size=17_408,
    num_heads=40,
    num_kv_heads=8,
    head_dim=128,
    vocab_size=151_936,
    qk_norm=True,
    tied_head=False,
    norm_eps=1e-6,
    rope=Rope(theta=1e6, max_positions=40_960),
)
