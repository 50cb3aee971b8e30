"""The programs of one model."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from pypto_lib.program import Program
from pypto_serving.kernels.decode import build_decode
from pypto_serving.kernels.embedding import build_embedding
from pypto_serving.kernels.head import build_head
from pypto_serving.kernels.layer import LayerProgram
from pypto_serving.kernels.prefill import build_prefill
from pypto_serving.kernels.shape import KernelShape


@dataclass(frozen=True)
class Programs:
    embedding: Program
    prefill: LayerProgram
    decode: LayerProgram
    head: Program

    def __iter__(self) -> Iterator[Program]:
        return iter((self.embedding, self.prefill, self.decode, self.head))


@functools.cache
def build_programs(shape: KernelShape) -> Programs:
    """Cheap: nothing is traced until a program is compiled or launched."""
    return Programs(build_embedding(shape), build_prefill(shape), build_decode(shape), build_head(shape))
