import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pypto_serving.worker.npu.simulator import SimulatorDevice
from pypto_serving.worker.npu.used_pages import run_on_used_pages


def test_the_peak_counts_each_storage_once_and_forgets_what_was_freed():
    device = SimulatorDevice(1 << 30)
    weights = device.allocate((1000,), torch.float32)

    def work():
        for _ in range(3):
            view = device.allocate_output((100,), torch.float32)[:10]
            view.exp()
            del view

    usage = device.measure(work)
    assert (usage.held, usage.peak) == (weights.nbytes, weights.nbytes + 400 + 40)


def test_the_interpreter_gets_only_the_used_pages_and_long_requests_one_at_a_time():
    keys = torch.arange(1000.0).repeat_interleave(4)[:, None]
    scratch = ("normed", "queries", "attended", "residual", "gated", "codes", "token_scales")
    arguments = {name: torch.zeros(3, 1) for name in ("hidden", "cos", "sin", *scratch)}
    arguments |= dict(
        input_norm=torch.zeros(1, 1),
        query_starts=torch.arange(4, dtype=torch.int32),
        slots=torch.tensor([[900 * 4 + 1], [7 * 4], [30 * 4 + 2]], dtype=torch.int32),
        page_table=torch.tensor([[5, 900], [7, 0], [31, 30]], dtype=torch.int32),
        context_lens=torch.tensor([6, 1, 5000], dtype=torch.int32),
        keys=keys,
        values=keys.clone(),
    )
    seen = []

    def run(part):
        seen.append((len(part["keys"]) // 4, part["keys"][part["page_table"] * 4, 0].tolist()))
        part["keys"][part["slots"]] = -1

    run_on_used_pages(run, arguments, 4)
    assert seen == [(4, [[5, 900], [7, 0]]), (2, [[31, 30]])]
    assert (keys[:, 0] == -1).nonzero()[:, 0].tolist() == [28, 122, 3601]


QUIET = """
import logging
from support.kernel_rig import Rig, make_device

rig = Rig(make_device("a2a3sim"))
rig.device.compile(rig.kernels.programs.layers[0])
rig.run_layer([(3, 1)]).assert_small()
assert not logging.root.handlers and logging.root.level == logging.WARNING
"""


@pytest.mark.sim
def test_it_prints_nothing_and_leaves_nothing_behind(tmp_path):
    from pypto_lib.calculator import cached_calculator

    places = {name: tmp_path / name for name in ("HOME", "TMPDIR", "PWD")}
    for place in places.values():
        place.mkdir()
    settings = {"XDG_CACHE_HOME": cached_calculator().parents[1], "PYTHONPATH": Path(__file__).parents[2], **places}
    result = subprocess.run(
        [sys.executable, "-c", QUIET], cwd=places["PWD"], env={**os.environ, **settings}, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert [path for place in places.values() for path in place.iterdir()] == []
