"""Holds the gRPC server that one Unity game calls. A call's reply is the next command."""

import concurrent.futures
import contextlib
import queue
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ppo_jax.envs.adapters import game_copy
from ppo_jax.envs.adapters.unity.messages import CLOSED, OK, Envelope
from ppo_jax.envs.host.checks import EnvApiError
from ppo_jax.envs.host.watchdog import TICK_SECONDS

_SERVICE = "communicator_objects.UnityToExternalProto"
_FAREWELL = Envelope(header={"status": CLOSED}).SerializeToString()
_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two trainers would share one port, and each other's games
    ("grpc.max_receive_message_length", 4 * game_copy.MAX_MESSAGE_BYTES),  # so that we can name an excess
    ("grpc.max_send_message_length", -1),
]


class UnityLink(game_copy.GameCopy):
    """Listens on loopback for one copy of a game. `receive` and `send` take turns."""

    def __init__(self, index: int, port: int, timeout: float | None) -> None:
        super().__init__(index, timeout)
        self._requests, self._replies = queue.SimpleQueue[bytes](), queue.SimpleQueue[bytes]()
        self._is_closed = False
        game_copy.listen(port).close()  # gRPC does not say why it cannot listen
        self._threads = concurrent.futures.ThreadPoolExecutor(1, "ppo_jax Unity link")
        methods = {"Exchange": grpc.unary_unary_rpc_method_handler(self._exchange)}
        handler = grpc.method_handlers_generic_handler(_SERVICE, methods)
        self._server = grpc.server(self._threads, [handler], options=_OPTIONS)
        try:
            self.port = self._server.add_insecure_port(f"{game_copy.LOOPBACK}:{port}")
        except RuntimeError:
            raise game_copy.port_error(port, "it is in use") from None
        self._server.start()

    def _exchange(self, request: bytes, context: Any) -> bytes:
        if self._is_closed:
            return _FAREWELL
        self._requests.put(request)
        return self._replies.get()

    def _poll(self) -> bytes | None:
        with contextlib.suppress(queue.Empty):
            return self._requests.get(timeout=TICK_SECONDS)
        return None

    def receive(self) -> Any:
        """Waits for the game's next call, and returns its output."""
        request = self.wait_for(self._poll)
        if len(request) > game_copy.MAX_MESSAGE_BYTES:
            raise EnvApiError(
                f"sent a message of {len(request):,} bytes, and the limit is "
                f"{game_copy.MAX_MESSAGE_BYTES:,}. Use smaller images, or fewer agents in each copy"
            )
        try:
            envelope = Envelope.FromString(request)
        except DecodeError:
            raise EnvApiError("sent a message that is not one of ML-Agents") from None
        if envelope.header.status != OK:
            self._replies.put(_FAREWELL)
            raise self.gone()
        return envelope.output

    def send(self, envelope: Any) -> None:
        envelope.header.status = OK
        self._replies.put(envelope.SerializeToString())

    def disconnect(self) -> None:
        self._is_closed = True
        self._replies.put(_FAREWELL)
        self._server.stop(grace=0.5).wait()
        self._threads.shutdown()
