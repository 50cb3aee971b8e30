"""The NPU executor and the two devices that run PyPTO programs."""
