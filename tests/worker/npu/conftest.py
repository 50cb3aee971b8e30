import importlib.util

import pytest

from support.fake_npu import FakeNpu


@pytest.fixture
def npu(request, monkeypatch, tmp_path):
    if request.node.get_closest_marker("sim") and importlib.util.find_spec("pypto"):
        # Both must load before CANN seems to be there: PyPTO would look for its libraries.
        importlib.import_module("pypto_lib.dsl")
        importlib.import_module("pypto_lib.calculator").load_calculator()
    fake = FakeNpu()
    fake.install(monkeypatch, tmp_path / "cann")
    with fake:
        yield fake
