"""The serving worker: executors, devices and the sampler."""
