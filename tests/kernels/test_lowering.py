"""Only lowering finds a tile that overflows a buffer, and only at the real size."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.sim

QWEN3 = dict(kv_heads=8, head_dim=128, vocab=151_936, positions=40_960, qk_norm=True, eps=1e-6, page_size=128)
QWEN3_14B = QWEN3 | dict(hidden=5120, mlp=17_408, heads=40)
OTHERS = {
    "0.6B": QWEN3 | dict(hidden=1024, mlp=3072, heads=16),
    "1.7B": QWEN3 | dict(hidden=2048, mlp=6144, heads=16),
    "4B": QWEN3 | dict(hidden=2560, mlp=9728, heads=32),
    "8B": QWEN3 | dict(hidden=4096, mlp=12_288, heads=32),
    "32B": QWEN3 | dict(hidden=5120, mlp=25_600, heads=64),
    "0.6B-small-pages-yarn": QWEN3 | dict(hidden=1024, mlp=3072, heads=16, page_size=16, positions=131_072),
}
PROGRAMS = ["embedding", "prefill", "decode", "head"]

SCRIPT = """
from pypto_lib.linear import CubeTile
from pypto_lib.lowering import lower
from pypto_serving.kernels.{name} import build_{name}
from pypto_serving.kernels.shape import KernelShape
from pypto_serving.kernels.tiles import MatmulTiles

lower(build_{name}(KernelShape(**{shape}), {tiles}))
"""


def lower(name, shape, tiles=""):
    """In a process of its own: PyPTO keeps its memory, and does not survive a failure."""
    script = SCRIPT.format(name=name, shape=shape, tiles=tiles)
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize("name", PROGRAMS)
def test_qwen3_14b(name):
    result = lower(name, QWEN3_14B)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("size", OTHERS)
def test_the_other_qwen3_sizes(size, name):
    result = lower(name, OTHERS[size])
    assert result.returncode == 0, result.stderr


def test_control_an_oversized_tile_is_rejected_with_the_reason():
    result = lower("head", QWEN3_14B | dict(vocab=1024), "MatmulTiles(16, CubeTile((16, 16), (512, 512), (256, 256)))")
    assert "ProgramError: PyPTO failed on head" in result.stderr
    assert "L0B" in result.stderr
