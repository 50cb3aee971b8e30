import pytest

from pypto_serving import EngineConfig
from pypto_serving.cli.flags import markdown_table
from pypto_serving.server.config import ServerConfig
from support.servers import ROOT


@pytest.mark.parametrize("table", [EngineConfig, ServerConfig])
def test_the_options_page_is_current(table):
    assert markdown_table(table) in (ROOT / "docs/options.md").read_text(), "run `make docs`"
