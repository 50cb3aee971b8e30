"""Log lines for the programs we start. Importing the package configures no logging."""

import logging


def log_to_stderr(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("pypto_serving").setLevel(level)
