"""A serving runtime for Qwen3 on Ascend NPUs."""
