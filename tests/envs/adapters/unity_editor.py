"""Stands in for Unity's editor, with the stand-in game on a thread, which is quicker than a build."""

import contextlib
import socket
import threading

import grpc

from bench import unity_game


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def game(*arguments, kind=unity_game.Game):
    return kind(unity_game.parser().parse_args(list(map(str, arguments))))


def press_play(port, *arguments, kind=unity_game.Game):
    """Starts a game that waits for a trainer on this port, and returns it."""
    started = game("--mlagents-port", port, *arguments, kind=kind)

    def play():
        with contextlib.suppress(grpc.RpcError):
            unity_game.train(started, started.options)

    threading.Thread(target=play, daemon=True).start()
    return started


def editor(*arguments, **kwargs):
    """Returns a started game, and the `env` settings that reach it."""
    port = free_port()
    return press_play(port, *arguments), {"id": "unity:editor", "kwargs": {"port": port, **kwargs}}
