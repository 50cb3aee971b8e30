"""Qwen3-14B's real config, tokenizer and template, where they are to be had."""

import os
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("QWEN3_FILES", Path(__file__).parents[3] / "shared" / "qwen3"))
needs_qwen3_files = pytest.mark.skipif(
    not (FOLDER / "tokenizer.json").exists(), reason="set QWEN3_FILES to a folder with Qwen3-14B's JSON files"
)
