"""The serving worker: executors, devices and the sampler."""

import os

# torch loads torch_npu by itself, and then fails to import wherever CANN is not set up. The card's device loads it.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
