"""The decoder compiled for the host by numba. Nothing here imports PyPTO."""
