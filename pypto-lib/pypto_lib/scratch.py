"""Keep PyPTO's logs and build products out of the working and home directories."""

import atexit
import functools
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PREFIX = "pypto-scratch-"
_OUTPUT_VARIABLE = "TILE_FWK_OUTPUT_DIR"
_LOG_VARIABLE = "ASCEND_PROCESS_LOG_PATH"


@functools.cache
def redirect_output() -> Path:
    """Point PyPTO at a directory that lasts as long as this process. A user's own settings win."""
    root = Path(tempfile.mkdtemp(prefix=_PREFIX))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    variables = [_OUTPUT_VARIABLE, "PYPTO_HOME"]
    # With CANN the log path is also the driver's, and its users expect those logs in the usual place.
    if not os.environ.get("ASCEND_HOME_PATH"):
        variables.append(_LOG_VARIABLE)
    for variable in variables:
        value = os.environ.get(variable)
        # A parent process's scratch directory may vanish before this process is done.
        if not value or Path(value).name.startswith(_PREFIX):
            os.environ[variable] = str(root)
    return root


@contextmanager
def run_directory() -> Iterator[Path]:
    """A directory for the graphs and dumps of one run, so that a long-lived process does not fill the disk."""
    with tempfile.TemporaryDirectory(dir=redirect_output()) as directory:
        previous = os.environ[_OUTPUT_VARIABLE]
        os.environ[_OUTPUT_VARIABLE] = directory
        try:
            yield Path(directory)
        finally:
            os.environ[_OUTPUT_VARIABLE] = previous


def logged_errors() -> list[str]:
    """This process's error lines in PyPTO's log, oldest first. A failed pass gives its reason nowhere else."""
    root = Path(os.environ.get(_LOG_VARIABLE) or Path.home() / "ascend" / "log")
    logs = sorted(root.glob(f"debug/plog/*{os.getpid()}_*.log"), key=lambda log: log.stat().st_mtime)
    return [line for log in logs for line in log.read_text(errors="replace").splitlines() if line.startswith("[ERROR]")]
