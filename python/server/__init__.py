"""The OpenAI-style HTTP server and its client for the worker process."""
