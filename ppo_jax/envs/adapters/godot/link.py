"""Holds the socket that one Godot game connects to. A message is its length and then JSON."""

import contextlib
import json
import re
import socket
from typing import Any

from ppo_jax.envs.adapters import game_copy
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.watchdog import TICK_SECONDS

# Older versions of Godot write these words, which are not JSON. Strings are matched so that they are skipped.
_NON_FINITE = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|-?nan|inf')
_AS_PYTHON_READS = {b"nan": b"NaN", b"-nan": b"NaN", b"inf": b"Infinity"}


class GodotLink(game_copy.GameCopy):
    """Listens on loopback for one copy of a game."""

    def __init__(self, index: int, port: int, timeout: float | None) -> None:
        super().__init__(index, timeout)
        self._socket = game_copy.listen(port)
        self._socket.settimeout(TICK_SECONDS)
        self.port = self._socket.getsockname()[1]

    def accept(self) -> None:
        """Waits for the game, and stops listening for others."""

        def poll() -> socket.socket | None:
            with contextlib.suppress(TimeoutError):
                return self._socket.accept()[0]
            return None

        connection = self.wait_for(poll)
        self._socket.close()
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, kind: str, **fields: Any) -> None:
        data = json.dumps({"type": kind, **fields}).encode()
        self._socket.settimeout(self._timeout)
        try:
            self._socket.sendall(len(data).to_bytes(4, "little") + data)
        except OSError:
            raise self.gone() from None

    def receive(self, kind: str) -> dict[str, Any]:
        """Waits for a message, which must be of the type `kind`.

        Replies to `call` are skipped and never waited for, since a game without the plugin may send none.
        """
        while isinstance(message := self._read_json(), dict) and message.get("type") == "call":
            pass
        if not isinstance(message, dict) or message.get("type") != kind:
            raise EnvApiError(f"sent {message!r:.200}, in place of a message of the type {kind}")
        return message

    def _read_json(self) -> object:
        self._socket.settimeout(TICK_SECONDS)
        size = int.from_bytes(self._read(4), "little")
        if size > game_copy.MAX_MESSAGE_BYTES:
            raise EnvApiError(
                f"sent a message of {size:,} bytes, and the limit is {game_copy.MAX_MESSAGE_BYTES:,}"
            )
        data = bytes(self._read(size))
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(data)
        try:
            return json.loads(_NON_FINITE.sub(lambda x: _AS_PYTHON_READS.get(x[0], x[0]), data))
        except (ValueError, RecursionError):
            raise EnvApiError(f"sent a message that is not JSON: {data[:200]!r}") from None

    def _read(self, size: int) -> bytearray:
        data = bytearray()

        def poll() -> bytes | None:
            try:
                return self._socket.recv(min(size - len(data), 2**20))
            except TimeoutError:
                return None
            except OSError:
                return b""

        while len(data) < size:
            if not (part := self.wait_for(poll)):
                raise self.gone()
            data += part
        return data

    def disconnect(self) -> None:
        self._timeout = TICK_SECONDS
        if self._has_connected and not self.is_lost:
            with contextlib.suppress(game_copy.GameLost):
                self.send("close")
        self._socket.close()
