"""From options to a running engine."""

from pathlib import Path

from pypto_serving.core.config import EngineConfig
from pypto_serving.core.engine import Engine
from pypto_serving.core.errors import StartupError
from pypto_serving.core.registration import register_model
from pypto_serving.worker.backends import create_executor


def start_engine(config: EngineConfig, folder: Path) -> Engine:
    executor = create_executor(config, folder)
    try:
        return Engine(config, executor, register_model(config, executor))
    except MemoryError as error:
        raise StartupError(f"The device ran out of memory while the model was loading: {error}") from error
