"""What a host has of the things that each platform needs. Nothing is imported here: a broken install may crash."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

DEVICE_FOLDER = Path("/dev")
DRIVER_FILE = Path("/usr/local/Ascend/driver/version.info")

PLATFORMS = ("cpu", "a2a3sim", "a2a3")
_KERNELS, _CARD = PLATFORMS[1:], PLATFORMS[2:]

_PYPTO = "0.2.0"
_OLDEST_DRIVER, _OLDEST_CANN = (25, 2), (8, 5)
# As torch_npu publishes them.
_PAIRINGS: dict[tuple[int, ...], tuple[str, ...]] = {
    (9, 1): ("2.12.0", "2.11.0", "2.10.0.post4", "2.9.0.post6", "2.7.1.post8"),
    (9, 0): ("2.10.0", "2.9.0.post2"),
    (8, 5): ("2.9.0", "2.8.0.post2"),
}
_IMPORT_SECONDS = 120


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    remedy: str | None = None  # None if all is well
    blocks: tuple[str, ...] = ()  # the platforms that cannot run until the remedy is applied; none for a warning


def check_host() -> list[Finding]:
    return [*_check_card(), *_check_torch(), _check_pypto(), *_check_tools(), *_check_settings()]


def _finding(subject: str, found: str | None, fine: object, remedy: str, blocks: tuple[str, ...] = ()) -> Finding:
    return Finding(subject, found or "not found", *(() if fine else (remedy, blocks)))


def _check_card() -> Iterator[Finding]:
    cards = sorted(path.name for path in DEVICE_FOLDER.glob("davinci[0-9]*"))
    yield _finding("cards", ", ".join(cards), cards, "Check `npu-smi info`; a container must be given them.", _CARD)
    driver = _read_version(DRIVER_FILE)
    if driver or not cards:
        yield _finding("driver", driver, _release(driver) >= _OLDEST_DRIVER, "Install 25.2 or later.", _CARD)
    else:  # a container often has the driver's libraries without this file
        yield Finding("driver", "version unknown", f"{DRIVER_FILE} is missing; PyPTO needs 25.2 or later.")
    home = os.environ.get("ASCEND_HOME_PATH")
    if not home:
        yield Finding("CANN", "ASCEND_HOME_PATH is unset", "Source CANN's set_env.sh.", _CARD)
        return
    if cann := _cann_version():
        yield _finding("CANN", f"{cann} in {home}", _release(cann) >= _OLDEST_CANN, "Install 8.5.0 or later.", _CARD)
    else:
        yield Finding("CANN", f"version unknown in {home}", "opp/version.info is missing; install the ops package.")
    headers = Path(os.environ.get("PTO_TILE_LIB_CODE_PATH") or home, "include", "pto")
    found = str(headers) if headers.is_dir() else None
    yield _finding("pto-isa", found, found, "Install it, or set PTO_TILE_LIB_CODE_PATH.", _CARD)


def _check_torch() -> Iterator[Finding]:
    torch, torch_npu = _installed("torch"), _installed("torch_npu")
    yield _loading("torch", torch, "torch", "Install torch 2.6 or later.", PLATFORMS)
    yield _loading("torch_npu", torch_npu, "torch, torch_npu", "Install the release that suits CANN.", _CARD)
    if not (torch and torch_npu):
        return
    paired = _release(torch) == _release(torch_npu) and not re.search(r"\+(cu|rocm|xpu)", torch)
    wanted = ".".join(map(str, _release(torch_npu)))
    yield _finding("torch pairing", f"{torch} with {torch_npu}", paired, f"Install torch {wanted}, CPU build.", _CARD)
    if cann := _cann_version():
        published = _PAIRINGS.get(_release(cann), ())
        advice = f"Published for this CANN: {', '.join(published)}." if published else "See torch_npu's release notes."
        yield _finding("CANN pairing", f"{cann} with {torch_npu}", torch_npu in published, advice)


def _check_pypto() -> Finding:
    version, remedy = _installed("pypto"), f"Install pypto=={_PYPTO}, which the sim and npu extras bring."
    if version != _PYPTO:
        return _finding("pypto", version, False, remedy, _KERNELS)
    return _loading("pypto", version, "pypto_lib.dsl", remedy, _KERNELS)


def _check_tools() -> Iterator[Finding]:
    beside_python = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    for tool, path, remedy, blocks in (
        ("bisheng", None, "CANN's set_env.sh puts it on PATH.", _CARD),
        ("g++", None, "Install it.", _KERNELS),
        ("make", None, "Install it.", _KERNELS),
        ("cmake", beside_python, "Install the sim extra.", ("a2a3sim",)),
    ):
        found = shutil.which(tool, path=path)
        yield _finding(tool, found, found, remedy, blocks)


def _check_settings() -> Iterator[Finding]:
    if queue := os.environ.get("TASK_QUEUE_ENABLE"):
        yield _finding("TASK_QUEUE_ENABLE", queue, queue != "2", "Graphs cannot be captured at 2; unset it.")
    if (visible := os.environ.get("ASCEND_RT_VISIBLE_DEVICES")) is not None:
        ids = [int(each) for each in visible.split(",")] if re.fullmatch(r"\d+(,\d+)*", visible) else []
        remedy = "List the cards in ascending order, with commas and no spaces."
        yield _finding("ASCEND_RT_VISIBLE_DEVICES", repr(visible), ids and ids == sorted(set(ids)), remedy)


def _loading(subject: str, version: str | None, modules: str, remedy: str, blocks: tuple[str, ...]) -> Finding:
    if version is None:
        return Finding(subject, "not installed", remedy, blocks)
    fault = _import_fault(modules)
    return _finding(subject, f"{version} does not load: {fault}" if fault else version, not fault, remedy, blocks)


def _import_fault(modules: str) -> str | None:
    command = [sys.executable, "-c", f"import {modules}"]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer in {_IMPORT_SECONDS} s"
    last_line = child.stderr.strip().rpartition("\n")[2]
    return (last_line or f"status {child.returncode}") if child.returncode else None


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cann_version() -> str | None:
    home = os.environ.get("ASCEND_HOME_PATH")
    return _read_version(Path(home, "opp", "version.info")) if home else None


def _read_version(path: Path) -> str | None:
    try:
        match = re.search(r"^\s*Version=(\S+)", path.read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return None
    return match[1] if match else None


def _release(version: str | None) -> tuple[int, ...]:
    """The first two numbers."""
    return tuple(int(number) for number in re.findall(r"\d+", version or "")[:2])
