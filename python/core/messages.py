"""What the front process and a worker say to each other: MessagePack, each message after its length."""

import struct

import msgspec

from pypto_serving.core.config import EngineConfig
from pypto_serving.core.registration import Registration
from pypto_serving.core.request import NewRequest, TokenOutput
from pypto_serving.core.stats import EngineStats
from pypto_serving.core.timeline import Recording


class Start(msgspec.Struct, tag=True):
    config: EngineConfig
    folder: bytes  # a path need not be valid UTF-8
    log_level: int


class Abort(msgspec.Struct, tag=True, array_like=True):
    request_id: int


class Ready(msgspec.Struct, tag=True, array_like=True):
    registration: Registration


class Failed(msgspec.Struct, tag=True, array_like=True):
    """The worker's last message."""

    reason: str


class StepOutputs(msgspec.Struct, tag=True, array_like=True):
    outputs: list[TokenOutput]
    stats: EngineStats


class ResetPrefixCache(msgspec.Struct, tag=True, array_like=True):
    force: bool


class ResetAnswer(msgspec.Struct, tag=True, array_like=True):
    succeeded: bool


class StartProfile(msgspec.Struct, tag=True, array_like=True):
    pass


class StopProfile(msgspec.Struct, tag=True, array_like=True):
    """Answered with a `Recording`."""


Command = NewRequest | Abort | ResetPrefixCache | StartProfile | StopProfile
Report = Ready | Failed | StepOutputs | ResetAnswer | Recording

LENGTH = struct.Struct("<I")


def frame(message: msgspec.Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(body)) + body
