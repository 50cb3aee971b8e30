"""PyPTO's limits on tensors, for code that must not import it."""

MAX_ELEMENTS = 2**31 - 1
MAX_MATMUL_DEPTH = 65535  # the last axis of either operand
ALIGNMENT = 16  # bf16 elements in the 32 bytes that a core loads at a time
