"""Where compiled code is kept between starts."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def _choose_folder() -> Path:
    # Named for all these sources, as numba notices a change only in the file of the function it loads.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not root.is_absolute():  # a user with no home: numba then finds this unwritable, and looks elsewhere
        root = Path(os.devnull)
    return root / "pypto-serving" / f"cpu-{hashlib.sha256(sources).hexdigest()[:16]}"


FOLDER = _choose_folder()


def seal() -> None:
    """Note each file's checksum, once its code has run."""
    with suppress(OSError):
        for _, mark in _files_and_marks():
            mark.touch()


def discard_unsealed() -> None:
    """numba runs whatever it finds, and compiles again what is missing."""
    with suppress(OSError):
        for path, mark in _files_and_marks():
            if not mark.exists():
                path.unlink(missing_ok=True)


def _files_and_marks() -> Iterator[tuple[Path, Path]]:
    for path in FOLDER.glob("*/*.nb[ci]"):
        yield path, path.with_name(f"{hashlib.sha256(path.read_bytes()).hexdigest()}.sealed")
