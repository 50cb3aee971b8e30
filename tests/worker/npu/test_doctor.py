"""`pypto-serve doctor` on made-up hosts, and on a stand-in for a card."""

import os
import re
from pathlib import Path

import pytest

from pypto_serving.cli.main import main
from pypto_serving.worker.npu import host_check
from pypto_serving.worker.npu.ascend import AscendDevice


@pytest.fixture
def host(npu, tmp_path, monkeypatch):
    """Everything that a card needs. The result holds its packages' versions."""
    packages = {"torch": "2.9.0+cpu", "torch_npu": "2.9.0", "pypto": "0.2.0"}
    (tmp_path / "davinci1").touch()
    (tmp_path / "driver.info").write_text("Version=25.3.rc1\nascendhal_version=7.35.23\n")
    (opp := Path(os.environ["ASCEND_HOME_PATH"], "opp")).mkdir()
    (opp / "version.info").write_text("Version=8.5.0.2.220\n")
    monkeypatch.setattr(host_check, "DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(host_check, "DRIVER_FILE", tmp_path / "driver.info")
    monkeypatch.setattr(host_check, "_installed", packages.get)
    monkeypatch.setattr(host_check, "_import_fault", lambda modules: None)
    return packages


def faults():
    """Each subject that needs a remedy, and whether it holds back a card."""
    findings = host_check.check_host()
    return {each.subject: "a2a3" in each.blocks for each in findings if each.remedy and each.subject != "cmake"}


def doctor(capsys, *flags):
    try:
        main(["doctor", *map(str, flags)])
    except SystemExit as stop:
        return stop.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        ({}, {}),
        ({"torch": "2.10.0+cpu"}, {"torch pairing": True}),
        ({"torch": "2.9.0+cu128"}, {"torch pairing": True}),
        ({"torch": "2.12.0", "torch_npu": "2.12.0"}, {"CANN pairing": False}),
        ({"torch_npu": None}, {"torch_npu": True}),
        ({"pypto": "0.2.1"}, {"pypto": True}),
    ],
)
def test_packages(host, versions, expected):
    host.update(versions)
    assert faults() == expected


def test_an_old_driver_a_missing_compiler_and_harmful_settings(host, tmp_path, monkeypatch, capsys):
    (tmp_path / "driver.info").write_text("Version=24.1.0\n")
    Path(os.environ["ASCEND_HOME_PATH"], "bisheng").unlink()
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "0, 1")
    assert faults() == {"driver": True, "bisheng": True, "TASK_QUEUE_ENABLE": False, "ASCEND_RT_VISIBLE_DEVICES": False}
    status, report = doctor(capsys)
    assert (
        status == 1 and re.search(r"FAIL +driver +24\.1\.0\. Install 25\.2", report) and "No kernel was run" in report
    )


def test_without_a_card_only_asking_for_one_fails(host, tmp_path, capsys):
    (tmp_path / "davinci1").unlink()
    assert (doctor(capsys)[0], doctor(capsys, "--platform", "a2a3")[0]) == (0, 1)


def test_an_import_that_fails_or_crashes_is_reported(tmp_path, monkeypatch):
    (tmp_path / "failing.py").write_text("raise ImportError('libhccl.so is missing')")
    (tmp_path / "crashing.py").write_text("import os; os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = [host_check._import_fault(name) for name in ("json", "failing", "crashing")]
    assert found == [None, "ImportError: libhccl.so is missing", "status 9"]


@pytest.mark.sim
def test_a_card_that_computes_wrongly_fails(host, monkeypatch, tiny_qwen3, capsys):
    monkeypatch.setattr(AscendDevice, "launch", lambda device, program, arguments: None)
    status, report = doctor(capsys, "--device", 1, "--model", tiny_qwen3)
    assert status == 1 and re.search(r"FAIL .* the decode4 kernel's output", report)
    for name in ("decode4", "decode16", "decode64", "prefill", "embedding", "head"):
        assert re.search(rf"^  {name}: .* \d+\.\d+ +\d+\.\d+$", report, re.MULTILINE)


@pytest.mark.sim
@pytest.mark.slow
def test_the_interpreter_passes_and_is_not_timed(capsys):
    status, report = doctor(capsys, "--platform", "a2a3sim")
    assert status == 0 and re.search(r"ok +0\.0\d+ +the long4 kernel's output", report) and "Measured" not in report
