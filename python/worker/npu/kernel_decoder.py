"""The decoder as launches of PyPTO programs. It lays out arguments and does no arithmetic."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from pypto_serving.kernels.shape import KernelShape
from pypto_serving.model.batch import Batch
from pypto_serving.model.decoder import PlainDecoder
from pypto_serving.model.shape import ModelShape
from pypto_serving.worker.executor import Prediction
from pypto_serving.worker.npu.device import KernelDevice

if TYPE_CHECKING:
    from pypto_lib.program import Arguments, Program
    from pypto_serving.kernels.programs import Programs


def kernel_shape(shape: ModelShape, page_size: int, positions: int) -> KernelShape:
    return KernelShape(
        hidden=shape.hidden_size,
        mlp=shape.mlp_size,
        heads=shape.num_heads,
        kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        vocab=shape.vocab_size,
        positions=positions,
        qk_norm=shape.qk_norm,
        eps=shape.norm_eps,
        page_size=page_size,
    )


@dataclass(frozen=True)
class Embedded:
    """Float32, a row for each token."""

    hidden: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor


class KernelDecoder:
    """Computes what `model` does, from the same weights."""

    def __init__(self, model: PlainDecoder, programs: Programs, device: KernelDevice) -> None:
        self.model = model
        self.programs = programs
        self.device = device
        self._mask = device.upload(programs.prefill.attention.causal_mask())
        # A model without the q/k norm still has to pass something for it.
        self._unread_gain = device.allocate((model.shape.head_dim,), torch.bfloat16)

    def forward(self, batch: Batch, cache: torch.Tensor) -> Prediction:
        return self.predict(self.run_layers(self.embed(batch), batch, cache), batch.sample_rows)

    def embed(self, batch: Batch) -> Embedded:
        program, model = self.programs.embedding, self.model
        outputs = self._outputs(program, ("hidden", "cos", "sin"), tokens=len(batch.token_ids))
        tables = {"table": model.weights.embedding, "cos_table": model.cos, "sin_table": model.sin}
        self.device.launch(program, {"token_ids": batch.token_ids, "positions": batch.positions, **tables, **outputs})
        return Embedded(**outputs)

    def run_layers(self, embedded: Embedded, batch: Batch, cache: torch.Tensor) -> torch.Tensor:
        """Run as many layers as `cache` has. From the second layer on, `embedded.hidden` is overwritten."""
        program = self.programs.decode if batch.decode_only else self.programs.prefill
        shared = self._outputs(program, ("queries", "attended", "next_hidden"), tokens=len(batch.token_ids))
        hidden, next_hidden = embedded.hidden, shared.pop("next_hidden")
        shared |= {
            "cos": embedded.cos,
            "sin": embedded.sin,
            "slots": batch.slots[:, None],
            "page_table": batch.page_table,
            "context_lens": batch.context_lens,
        }
        if not batch.decode_only:
            shared |= {"query_starts": batch.query_starts, "mask": self._mask}
        for index, (keys, values) in enumerate(cache):
            state = {"hidden": hidden, "next_hidden": next_hidden, "keys": keys, "values": values}
            self.device.launch(program, {**shared, **self._layer_weights(index), **state})
            hidden, next_hidden = next_hidden, hidden
        return hidden

    def predict(self, hidden: torch.Tensor, sample_rows: torch.Tensor) -> Prediction:
        program, weights = self.programs.head, self.model.weights
        outputs = self._outputs(program, ("normed", "logits", "greedy_ids"), samples=len(sample_rows))
        if len(sample_rows):  # a step of unfinished prompts samples nothing
            inputs = {"hidden": hidden, "sample_rows": sample_rows, "final_norm": weights.final_norm[None]}
            self.device.launch(program, {**inputs, "weight": weights.head, **outputs})
        return Prediction(outputs["logits"], outputs["greedy_ids"].view(-1))

    def _layer_weights(self, index: int) -> Arguments:
        layer = self.model.weights.layers[index]
        gains = {name: getattr(layer, name) for name in ("input_norm", "q_norm", "k_norm", "post_norm")}
        rows = {name: (self._unread_gain if gain is None else gain)[None] for name, gain in gains.items()}
        return {**rows, "qkv": layer.qkv, "out": layer.out, "gate_up": layer.gate_up, "down": layer.down}

    def _outputs(self, program: Program, names: tuple[str, ...], **counts: int) -> dict[str, torch.Tensor]:
        parameters = program.parameters
        return {
            name: self.device.allocate_output(parameters[name].shape(counts), parameters[name].torch_dtype)
            for name in names
        }
