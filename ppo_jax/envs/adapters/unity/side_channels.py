"""Writes Unity's engine settings and environment parameters, and reads its statistics."""

import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppo_jax.config.samplers import Sampler
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.metrics import Statistic
from ppo_jax.errors import UsageError
from ppo_jax.utils.console import warn

MAX_STATISTICS = 256  # different names

_ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
_PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
_STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
_RESOLUTION, _TIME_SCALE, _TARGET_FRAME_RATE, _CAPTURE_FRAME_RATE = 0, 2, 3, 4
_CONSTANT, _SAMPLER = 0, 1
_UNITY_SAMPLERS = {"uniform": 0, "normal": 1}
_REDUCTIONS = {1: "last", 2: "sum"}  # any other is a mean, also a histogram


def _record(channel: uuid.UUID, payload: bytes) -> bytes:
    return channel.bytes_le + struct.pack("<i", len(payload)) + payload


def engine_settings(time_scale: float) -> bytes:
    """Returns the settings of real time for a scale of 1, and otherwise those of an unpaced, small window."""
    is_real_time = time_scale == 1
    payloads = [
        struct.pack("<if", _TIME_SCALE, time_scale),
        struct.pack("<ii", _TARGET_FRAME_RATE, 60 if is_real_time else -1),
        struct.pack("<ii", _CAPTURE_FRAME_RATE, 0 if is_real_time else 60),
        *([] if is_real_time else [struct.pack("<iii", _RESOLUTION, 84, 84)]),
    ]
    return b"".join(_record(_ENGINE, payload) for payload in payloads)


class Parameters:
    """Parameters send `env.params` and a lesson's params as a game's environment parameters.

    Unity draws from `uniform` and `normal` each time that the game reads one. It has no other samplers, so
    those are drawn here.
    """

    def __init__(self, params: Mapping[str, Any], lessons: Sequence[Mapping[str, Any]]) -> None:
        self._random, self._lesson = np.random.default_rng(0), 0
        self._lessons = [{name: Sampler("choice", [value]) for name, value in params.items()}]
        for index, lesson in enumerate(lessons):
            samplers = self._lessons[0] | {name: Sampler.of(value) for name, value in lesson.items()}
            if dropped := sorted(self._lessons[-1].keys() - samplers.keys()):
                raise UsageError(
                    f"curriculum[{index}] leaves out {dropped[0]}, and a game keeps a parameter once it is "
                    "set. Give it a value there, or in env.params."
                )
            self._lessons.append(samplers)
        for name, sampler in (item for samplers in self._lessons for item in samplers.items()):
            is_numeric = all(isinstance(x, int | float) and abs(x) < 1e38 for x in sampler.arguments)
            if not (is_numeric and name.isascii()):
                raise UsageError(
                    f"The parameter {name} cannot be sent to Unity, which takes a number under an ASCII "
                    "name. A sampler goes in a lesson of `curriculum`."
                )

    def seed(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def select(self, lesson: int) -> bool:
        """Sets the lesson, counted from 1. Returns whether it is another than before."""
        previous, self._lesson = self._lesson, lesson
        return lesson != previous

    def records(self, only_drawn: bool) -> bytes:
        """Returns every parameter, or only new draws of those that are drawn here."""
        records = b""
        for name, sampler in self._lessons[self._lesson].items():
            if only_drawn and (sampler.kind in _UNITY_SAMPLERS or len(sampler.arguments) == 1):
                continue
            if sampler.kind in _UNITY_SAMPLERS:
                seed = int(self._random.integers(1, 2**31))
                value = struct.pack(
                    "<iiiff", _SAMPLER, seed, _UNITY_SAMPLERS[sampler.kind], *sampler.arguments
                )
            else:
                value = struct.pack("<if", _CONSTANT, sampler.draw(self._random))
            records += _record(_PARAMETERS, struct.pack("<i", len(name)) + name.encode() + value)
        return records


class StatisticsReader:
    """Reads what a game sends on its side channels."""

    def __init__(self) -> None:
        self._names, self._unknown_channels = set[str](), set[bytes]()

    def read(self, data: bytes) -> list[Statistic]:
        try:
            statistics = list(self._parse(data))
        except struct.error:
            raise EnvApiError("sent side channel data that is cut short or damaged") from None
        self._names.update(statistic.name for statistic in statistics)
        if len(self._names) > MAX_STATISTICS:
            raise EnvApiError(f"sent more than the limit of {MAX_STATISTICS} different statistics")
        return statistics

    def _parse(self, data: bytes) -> Iterator[Statistic]:
        offset = 0
        while offset < len(data):
            channel, size = struct.unpack_from("<16sI", data, offset)
            (payload,), offset = struct.unpack_from(f"{size}s", data, offset + 20), offset + 20 + size
            if channel == _STATISTICS:
                (length,) = struct.unpack_from("<I", payload)
                name, value, kind = struct.unpack_from(f"<{length}sfi", payload, 4)
                yield Statistic(name.decode(errors="replace"), value, _REDUCTIONS.get(kind, "mean"))
            elif channel not in self._unknown_channels:
                self._unknown_channels.add(channel)
                warn(f"The game sends on the side channel {uuid.UUID(bytes_le=channel)}, which is not read.")
