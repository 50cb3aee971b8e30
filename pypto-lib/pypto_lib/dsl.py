"""The one place that imports PyPTO, with the names every operation uses."""

import logging
from typing import Any, TypeAlias

from pypto_lib.scratch import redirect_output

redirect_output()

# Importing PyPTO calls logging.basicConfig(level=DEBUG), which does nothing while the root logger has a handler.
_placeholder = logging.NullHandler()
logging.root.addHandler(_placeholder)
try:
    import pypto
finally:
    logging.root.removeHandler(_placeholder)

__all__ = ["BF16", "FP16", "FP32", "INT8", "INT32", "DataType", "Scalar", "Tensor", "pypto"]

# PyPTO ships no type information; these say which of its objects is meant.
Tensor: TypeAlias = Any
Scalar: TypeAlias = Any  # an int, or a symbolic integer known only when the program runs
DataType: TypeAlias = Any

BF16: DataType = pypto.DT_BF16
FP16: DataType = pypto.DT_FP16
FP32: DataType = pypto.DT_FP32
INT8: DataType = pypto.DT_INT8
INT32: DataType = pypto.DT_INT32
