"""The NPU executor and the two devices that run PyPTO programs.

No module here imports PyPTO when it is itself imported: `--kernels torch` works without it, and its absence must
reach the user as a message.
"""
