"""The serving worker: executors, devices and the sampler."""

import os

# torch loads torch_npu by itself, and then fails to import wherever CANN is not set up. The card's device loads it.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
# After each operation torch's threads would spin for milliseconds, on the cores that the CPU kernels need next.
os.environ.setdefault("GOMP_SPINCOUNT", "5000")
