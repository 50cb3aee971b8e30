"""The server on Ray Serve. Only this package imports Ray; a Serve config names `pypto_serving.server.ray:build`."""

from pypto_serving.server.ray.deployments import build

__all__ = ["build"]
