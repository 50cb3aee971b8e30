"""The tile table: every size that changes the programs' speed and not their results."""

from dataclasses import dataclass

from pypto_lib.attention import AttentionPlan
from pypto_lib.linear import CubeTile
from pypto_serving.kernels.shape import KernelShape


@dataclass(frozen=True)
class MatmulTiles:
    rows: int  # tokens per iteration; each iteration reads the weights once
    cube: CubeTile


@dataclass(frozen=True)
class LayerTiles:
    matmul: MatmulTiles
    query_tokens: int  # tokens per attention tile
    block_keys: int  # keys per softmax step, unless that would be more than `block_pages`
    block_pages: int = 8  # each page is a separate load, and a separate node in the graph

    def attention(self, shape: KernelShape) -> AttentionPlan:
        return AttentionPlan(
            kv_heads=shape.kv_heads,
            group=shape.heads // shape.kv_heads,
            head_dim=shape.head_dim,
            page_size=shape.page_size,
            block_pages=max(1, min(self.block_pages, self.block_keys // shape.page_size)),
            query_tokens=self.query_tokens,
        )


EMBEDDING_ROWS = 128
PREFILL = LayerTiles(MatmulTiles(128, CubeTile((128, 128), (128, 512), (256, 256))), query_tokens=128, block_keys=512)
DECODE = LayerTiles(MatmulTiles(16, CubeTile((16, 16), (128, 512), (256, 256))), query_tokens=1, block_keys=1024)
HEAD = MatmulTiles(16, CubeTile((16, 16), (128, 512), (256, 256)))
