"""A model's weights, laid out as the decoder and the kernels both read them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from pypto_serving.model.checkpoint import EMBEDDING, HEAD, Checkpoint
from pypto_serving.model.quantization import quantize_rows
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
    # With w8a8 the matrices are int8, and each of their outputs has a float32 scale.
    qkv_scale: torch.Tensor | None = None
    out_scale: torch.Tensor | None = None
    gate_up_scale: torch.Tensor | None = None
    down_scale: torch.Tensor | None = None

    def select(self, index: int | slice) -> "LayerWeights":
        """Of weights stacked along a first axis: one layer's, or a shorter stack."""
        return replace(self, **{name: stack[index] for name, stack in vars(self).items() if stack is not None})


@dataclass(frozen=True)
class ModelWeights:
    embedding: torch.Tensor
    stacked: LayerWeights  # every layer's, so that one launch of the kernels can run several
    final_norm: torch.Tensor
    head: torch.Tensor  # the embedding itself when they are tied

    @cached_property
    def layers(self) -> list[LayerWeights]:
        return [self.stacked.select(index) for index in range(len(self.stacked.qkv))]


def load_weights(
    checkpoint: Checkpoint,
    shape: ModelShape,
    allocate: Callable[..., torch.Tensor],
    on_loaded: Callable[[int], object] = lambda num_bytes: None,
) -> ModelWeights:
    """Copy each stored tensor straight into its place in memory from `allocate(shape)`.

    Quantised matrices and their scales come from `allocate(shape, dtype=...)`, and are made on the host one by one.
    """
    hidden = shape.hidden_size

    def fill(whole: torch.Tensor, parts: dict[str, int]) -> torch.Tensor:
        for name, part in zip(parts, torch.split(whole, list(parts.values())), strict=True):
            checkpoint.read_into(name, part)
            on_loaded(part.nbytes)
        return whole

    def single(name: str, rows: int, *columns: int) -> torch.Tensor:
        return fill(allocate((rows, *columns)), {name: rows})

    def read(parts: dict[str, int], *columns: int) -> torch.Tensor:
        stack = allocate((shape.num_layers, sum(parts.values()), *columns))
        for index, layer in enumerate(stack):
            fill(layer, {f"model.layers.{index}.{name}.weight": rows for name, rows in parts.items()})
        return stack

    def matrix(field: str, parts: dict[str, int], columns: int) -> dict[str, torch.Tensor]:
        if not shape.quantized:
            return {field: read(parts, columns)}
        size, heights = (shape.num_layers, sum(parts.values())), list(parts.values())
        codes, scales = allocate((*size, columns), dtype=torch.int8), allocate(size, dtype=torch.float32)
        for index in range(shape.num_layers):
            places = zip(parts, torch.split(codes[index], heights), torch.split(scales[index], heights), strict=True)
            for name, own_codes, own_scales in places:
                stored = torch.empty(own_codes.shape)
                checkpoint.read_into(f"model.layers.{index}.{name}.weight", stored)
                for place, values in zip((own_codes, own_scales), quantize_rows(stored), strict=True):
                    on_loaded(place.copy_(values).nbytes)
        return {field: codes, f"{field}_scale": scales}

    embedding = single(EMBEDDING, shape.vocab_size, hidden)
    head = embedding if shape.tied_head else single(HEAD, shape.vocab_size, hidden)
    widths = {"q": shape.q_width, "k": shape.kv_width, "v": shape.kv_width}
    stacked = LayerWeights(
        input_norm=read({"input_layernorm": hidden}),
        q_norm=read({"self_attn.q_norm": shape.head_dim}) if shape.qk_norm else None,
        k_norm=read({"self_attn.k_norm": shape.head_dim}) if shape.qk_norm else None,
        post_norm=read({"post_attention_layernorm": hidden}),
        **matrix("qkv", {f"self_attn.{name}_proj": rows for name, rows in widths.items()}, hidden),
        **matrix("out", {"self_attn.o_proj": hidden}, shape.q_width),
        **matrix("gate_up", {"mlp.gate_proj": shape.mlp_size, "mlp.up_proj": shape.mlp_size}, hidden),
        **matrix("down", {"mlp.down_proj": hidden}, shape.mlp_size),
    )
    return ModelWeights(embedding, stacked, single("model.norm.weight", hidden), head)
