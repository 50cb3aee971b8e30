"""A model's weights, laid out as the decoder and the kernels both read them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from pypto_serving.model.checkpoint import EMBEDDING, HEAD, Checkpoint
from pypto_serving.model.shape import ModelShape


@dataclass(frozen=True)
class LayerWeights:
    """Matrices are [outputs, inputs]."""

    input_norm: torch.Tensor
    qkv: torch.Tensor
    q_norm: torch.Tensor | None
    k_norm: torch.Tensor | None
    out: torch.Tensor
    post_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


@dataclass(frozen=True)
class ModelWeights:
    embedding: torch.Tensor
    layers: list[LayerWeights]
    final_norm: torch.Tensor
    head: torch.Tensor  # the embedding itself when they are tied


def load_weights(
    checkpoint: Checkpoint,
    shape: ModelShape,
    allocate: Callable[[tuple[int, ...]], torch.Tensor],
    on_loaded: Callable[[int], object] = lambda num_bytes: None,
) -> ModelWeights:
    """Copy each stored tensor straight into its place in memory from `allocate`."""
    hidden = shape.hidden_size

    def stack(parts: dict[str, int], *columns: int) -> torch.Tensor:
        whole = allocate((sum(parts.values()), *columns))
        for name, part in zip(parts, torch.split(whole, list(parts.values())), strict=True):
            checkpoint.read_into(name, part)
            on_loaded(part.nbytes)
        return whole

    def layer(index: int) -> LayerWeights:
        def read(parts: dict[str, int], *columns: int) -> torch.Tensor:
            return stack({f"model.layers.{index}.{name}.weight": rows for name, rows in parts.items()}, *columns)

        widths = {"q": shape.q_width, "k": shape.kv_width, "v": shape.kv_width}
        return LayerWeights(
            input_norm=read({"input_layernorm": hidden}),
            qkv=read({f"self_attn.{name}_proj": rows for name, rows in widths.items()}, hidden),
            q_norm=read({"self_attn.q_norm": shape.head_dim}) if shape.qk_norm else None,
            k_norm=read({"self_attn.k_norm": shape.head_dim}) if shape.qk_norm else None,
            out=read({"self_attn.o_proj": hidden}, shape.q_width),
            post_norm=read({"post_attention_layernorm": hidden}),
            gate_up=read({"mlp.gate_proj": shape.mlp_size, "mlp.up_proj": shape.mlp_size}, hidden),
            down=read({"mlp.down_proj": hidden}, shape.mlp_size),
        )

    embedding = stack({EMBEDDING: shape.vocab_size}, hidden)
    head = embedding if shape.tied_head else stack({HEAD: shape.vocab_size}, hidden)
    layers = [layer(index) for index in range(shape.num_layers)]
    return ModelWeights(embedding, layers, stack({"model.norm.weight": hidden}), head)
