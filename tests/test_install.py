"""The package as a user installs it, away from the checkout."""

import os
import subprocess
import sys

import pytest

from support.servers import ROOT, running_server


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_venv_serves(source, tiny_qwen3, tmp_path):
    def run(*command):
        subprocess.run(command, check=True, cwd=tmp_path)

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (target,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run(tmp_path / "venv/bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt", target)
    command = [tmp_path / "venv/bin/pypto-serve"]
    with running_server(
        tiny_qwen3, "--backend", "cpu", command=command, environment=os.environ, cwd=tmp_path
    ) as server:
        reply = server.openai.completions.create(model="m", prompt="ab", max_tokens=3, extra_body={"ignore_eos": True})
    assert reply.usage.completion_tokens == 3
