import socket
from pathlib import Path

import openai
import pytest

from support.checkpoints import edit_json
from support.scripts import scripted_server, weightless_model
from support.servers import failed_start


@pytest.fixture
def folder(tmp_path):
    return weightless_model(tmp_path)


def test_without_a_template_only_chat_is_refused(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=...)
    with scripted_server(folder) as server:
        server.say("ok")
        assert server.openai.completions.create(model="m", prompt="a").choices[0].text == "ok"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.openai.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])


def test_a_worker_that_cannot_start_gives_its_own_message(folder):
    flags = ["--backend", "cpu", "--load-format", "dummy", "--max-model-len", 64, "--num-kv-pages", 2]
    assert "needs 4 KV pages" in failed_start("--model", folder, *flags)


@pytest.mark.skipif(any(Path("/dev").glob("davinci*")), reason="this host has a card")
def test_asking_for_a_missing_npu_does_not_fall_back(tiny_qwen3):
    assert "CANN" in failed_start("--model", tiny_qwen3, "--backend", "npu")


def test_a_wrong_folder_and_a_bad_option_are_named(tmp_path):
    assert "does not exist" in failed_start("--model", tmp_path / "absent")
    assert "config.json" in failed_start("--model", tmp_path)
    assert "--npu-memory-utilization must be" in failed_start("--model", tmp_path, "--npu-memory-utilization", 2)


def test_a_busy_port_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in failed_start("--model", tmp_path, "--port", busy.getsockname()[1])
