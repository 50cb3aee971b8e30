"""Running the HTTP server from start-up to shutdown."""

import asyncio
import ipaddress
import logging
import signal
import socket

import uvicorn

from pypto_serving.core.errors import StartupError
from pypto_serving.server.app import create_app
from pypto_serving.server.async_llm import AsyncLLM
from pypto_serving.server.config import API_KEY_VARIABLE, ServerConfig
from pypto_serving.server.profiling import make_profile_folder

log = logging.getLogger(__name__)

_SECONDS_TO_DRAIN = 10


async def serve(llm: AsyncLLM, config: ServerConfig) -> None:
    """Serve until SIGINT or SIGTERM. Raises EngineError if the worker dies, so that a supervisor restarts us."""
    if config.profile:
        make_profile_folder(config.profile)
    with _bind(config) as listener:  # before the model loads, so that a busy port is reported at once
        async with llm:
            name = config.served_model_name or llm.config.model
            server = uvicorn.Server(
                uvicorn.Config(
                    create_app(llm, config),
                    log_config=None,
                    lifespan="off",
                    timeout_graceful_shutdown=_SECONDS_TO_DRAIN,
                )
            )

            def stop(*_: object) -> None:
                server.should_exit = True

            # uvicorn raises the signal again when it has drained; the worker has still to be stopped then.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, stop)
            worker_ended = asyncio.create_task(llm.worker.ended.wait())
            worker_ended.add_done_callback(stop)
            try:
                listener.listen()
            except OSError as error:  # another server bound the port too, and was ready first
                raise _cannot_listen(config, error) from error
            host, port = listener.getsockname()[:2]
            warn_if_open(host, config.api_key)
            log.info("Serving %s at http://%s:%d", name, f"[{host}]" if ":" in host else host, port)
            await server.serve([listener])
            llm.worker.check_alive()


def warn_if_open(address: str, api_key: str | None) -> None:
    if not api_key and not ipaddress.ip_address(address).is_loopback:
        log.warning("Anyone who can reach %s may use this server; set --api-key or %s", address, API_KEY_VARIABLE)


def _bind(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    # asyncio turns Nagle's delay off only on sockets whose protocol is named as TCP.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((config.host, config.port))
    except OSError as error:
        listener.close()
        raise _cannot_listen(config, error) from error
    return listener


def _cannot_listen(config: ServerConfig, error: OSError) -> StartupError:
    return StartupError(
        f"Cannot listen on {config.host} port {config.port}: {error.strerror}. Change --host or --port."
    )
