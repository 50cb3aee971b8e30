import signal
import socket
from pathlib import Path

import openai
import psutil
import pytest

from support.checkpoints import edit_json
from support.scripts import scripted_server, weightless_model
from support.servers import failed_start, wait_until


@pytest.fixture
def folder(tmp_path):
    return weightless_model(tmp_path)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_the_worker_ends_with_the_server(folder, number, status):
    with scripted_server(folder) as server:
        worker = server.info["replicas"][0]["pid"]
        server.process.send_signal(number)
        assert server.process.wait(60) == status
        wait_until(lambda: has_ended(worker))
        assert "Traceback" not in server.log


@pytest.mark.parametrize("cause", ["the real cause", "killed by signal 9"])
def test_a_failed_worker_fails_its_streams_and_the_server(folder, cause):
    with scripted_server(folder) as server:
        worker = psutil.Process(server.info["replicas"][0]["pid"])
        server.say("x" * 400, seconds_per_step=0.1)
        stream = server.openai.completions.create(model="m", prompt="a", max_tokens=400, stream=True)
        next(stream)
        worker.kill() if "signal" in cause else server.say("", crash=cause)
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert server.process.wait(60) == 1
        assert cause in server.log.splitlines()[-1]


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
