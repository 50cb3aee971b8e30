"""The front process's end of one worker."""

import asyncio
import logging
import os
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from pypto_serving.core.config import EngineConfig
from pypto_serving.core.errors import EngineError, StartupError
from pypto_serving.core.messages import (
    LENGTH,
    Abort,
    Failed,
    Ready,
    Report,
    ResetAnswer,
    ResetPrefixCache,
    Start,
    StartProfile,
    StepOutputs,
    StopProfile,
    frame,
)
from pypto_serving.core.registration import Registration
from pypto_serving.core.request import NewRequest, TokenOutput
from pypto_serving.core.stats import EngineStats
from pypto_serving.core.timeline import Recording

log = logging.getLogger(__name__)

_SECONDS_TO_EXIT = 5


class WorkerClient:
    def __init__(self, process: "subprocess.Popen[bytes]", reader: asyncio.StreamReader, writer: asyncio.StreamWriter):
        self.pid = process.pid
        self.failure: str | None = None
        self.ended = asyncio.Event()
        self.stats = EngineStats()
        self.on_step: Callable[[int], None] = lambda num_tokens: None
        self._answers: deque[asyncio.Future[Report]] = deque()
        self._progressed_at = time.monotonic()
        self._process = process
        self._reader = reader
        self._writer = writer
        self._decoder = msgspec.msgpack.Decoder(Report)
        self._listeners: dict[int, Callable[[TokenOutput], None]] = {}
        self._dispatcher: asyncio.Task[None] | None = None

    @classmethod
    async def spawn(cls, command: Sequence[str], config: EngineConfig, folder: Path) -> "WorkerClient":
        start = frame(Start(config, os.fsencode(folder), log.getEffectiveLevel()))
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONSAFEPATH": "1"},  # import nothing from the current folder
                start_new_session=True,  # Ctrl-C is for the front process, which then stops the worker
            )
        ours.sendall(start)
        return cls(process, *await asyncio.open_connection(sock=ours))

    async def wait_ready(self) -> Registration:
        report = await self._receive()
        if isinstance(report, Failed):
            raise StartupError(report.reason)
        assert isinstance(report, Ready)
        self._dispatcher = asyncio.create_task(self._dispatch())
        return report.registration

    def check_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    @property
    def seconds_stalled(self) -> float:
        """How long requests have been live with no token computed."""
        return time.monotonic() - self._progressed_at if self._listeners else 0.0

    def submit(self, request: NewRequest, listener: Callable[[TokenOutput], None]) -> None:
        """`listener` gets each output, the last with a finish reason, unless the request is aborted first."""
        self.check_alive()
        if not self._listeners:
            self._progressed_at = time.monotonic()
        self._writer.write(frame(request))
        self._listeners[request.request_id] = listener

    def abort(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None) is not None:
            self._writer.write(frame(Abort(request_id)))

    def deliver(self, report: StepOutputs) -> None:
        if num_tokens := report.stats.computed_tokens - self.stats.computed_tokens:
            self._progressed_at = time.monotonic()
            self.on_step(num_tokens)
        self.stats = report.stats
        for output in report.outputs:
            find = self._listeners.pop if output.finish_reason else self._listeners.get
            if listener := find(output.request_id, None):
                listener(output)

    async def reset_prefix_cache(self, force: bool) -> bool:
        answer = await self._ask(ResetPrefixCache(force))
        assert isinstance(answer, ResetAnswer)
        return answer.succeeded

    def start_profile(self) -> None:
        self.check_alive()
        self._writer.write(frame(StartProfile()))

    async def stop_profile(self) -> Recording:
        answer = await self._ask(StopProfile())
        assert isinstance(answer, Recording)
        return answer

    async def close(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.cancel()
        self._fail("The engine has been shut down.")
        self._writer.transport.abort()
        await self._reap()

    async def _ask(self, question: ResetPrefixCache | StopProfile) -> Report:
        """The worker answers in the order it was asked."""
        self.check_alive()
        answer: asyncio.Future[Report] = asyncio.get_running_loop().create_future()
        self._answers.append(answer)
        self._writer.write(frame(question))
        return await answer

    async def _dispatch(self) -> None:
        while not isinstance(report := await self._receive(), Failed):
            if isinstance(report, StepOutputs):
                self.deliver(report)
            elif not (answer := self._answers.popleft()).done():
                answer.set_result(report)
        self._fail(report.reason)

    async def _receive(self) -> Report:
        try:
            (length,) = LENGTH.unpack(await self._reader.readexactly(LENGTH.size))
            report: Report = self._decoder.decode(await self._reader.readexactly(length))
        except (asyncio.IncompleteReadError, ConnectionError):
            code = await self._reap()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            hint = " The system does that when it runs out of memory." if code == -9 else ""
            return Failed(f"The worker process {how}.{hint}")
        return report

    async def _reap(self) -> int:
        with suppress(subprocess.TimeoutExpired):
            return await asyncio.to_thread(self._process.wait, _SECONDS_TO_EXIT)
        self._process.kill()
        return await asyncio.to_thread(self._process.wait)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        listeners, self._listeners = self._listeners, {}
        for request_id, listener in listeners.items():
            listener(TokenOutput(request_id, [], "error", reason))
        for answer in self._answers:
            if not answer.done():
                answer.set_exception(EngineError(reason))
        self.ended.set()
