"""Stands in for Godot's editor, with replies that a test scripts."""

import contextlib
import json
import socket
import threading
import time

from tests.envs import opening


@contextlib.contextmanager
def editor(answer, answers_calls=False, **kwargs):
    """Yields an env whose game is `answer`, and what the game was sent.

    That maps each message but the handshake to its reply, as JSON data or bytes. With None it disconnects.
    A game without the plugin ignores `call`.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, received = probe.getsockname()[1], []

    def play():
        while (connection := socket.socket()).connect_ex(("127.0.0.1", port)):
            connection.close()
            time.sleep(0.02)
        with contextlib.suppress(ConnectionError), connection, connection.makefile("rb") as file:
            while size := int.from_bytes(file.read(4), "little"):
                received.append(message := json.loads(file.read(size)))
                if message["type"] == "handshake" or (message["type"] == "call" and not answers_calls):
                    continue
                if message["type"] == "close" or (reply := answer(message)) is None:
                    return
                data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
                connection.sendall(data if data[:1] == b"\xff" else len(data).to_bytes(4, "little") + data)

    threading.Thread(target=play, daemon=True).start()
    with opening.for_playing(id="godot:editor", kwargs={"port": port, **kwargs}) as env:
        yield env, received
