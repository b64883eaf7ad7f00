"""Helpers that run the viewer as a process or on a thread, and call its routes."""

import contextlib
import functools
import json
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from ppo_jax.inference.env_config import env_settings
from ppo_jax.watch import server
from ppo_jax.watch.models import ModelIndex
from ppo_jax.watch.playback import PlaybackSession
from tests import processes

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def ending(process):
    try:
        yield process
    finally:
        processes.end(process)


@contextlib.contextmanager
def viewer_process(source, *flags, port=0):
    words = [sys.executable, "-m", "ppo_jax.watch", source, *flags, "--port", str(port)]
    with ending(processes.start(words, stdout=subprocess.PIPE, text=True)) as process:
        yield process, process.stdout.readline().split()[-1]


@contextlib.contextmanager
def viewer_thread(source, *overrides, env=None, seed=0, paused=False, trainer=None):
    """Yields the viewer's future and its address. In this process it starts at once."""
    listener, is_over = server.listen(server.LOOPBACK, 0), threading.Event()

    def play():
        settings = functools.partial(env_settings, source, env_flag=env, overrides=overrides)
        with contextlib.closing(PlaybackSession(ModelIndex(str(source), None), settings, seed)) as session:
            session.inbox.post(server.Controls(paused=paused))
            session.refresh()
            with server.serving(session, listener, server.LOOPBACK) as is_serving:
                session.run(lambda: is_serving() and not is_over.is_set(), trainer)

    with listener, ThreadPoolExecutor() as pool:
        playing = pool.submit(play)
        playing.add_done_callback(lambda _: listener.close())
        try:
            yield playing, f"http://{server.LOOPBACK}:{listener.getsockname()[1]}/"
        finally:
            is_over.set()
            playing.result()


@contextlib.contextmanager
def viewer(source, *overrides, **options):
    with viewer_thread(source, *overrides, **options) as (_, url):
        wait_for(url, bool)
        yield url


def call(url, body=None, **headers):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with OPENER.open(request) as response:
            return json.loads(response.read() or "null")
    except urllib.error.HTTPError as error:
        return error.code


def wait_for(url, condition):
    for _ in range(1200):
        if condition(state := call(f"{url}api/state?scenes")):
            return state
        time.sleep(0.05)
    pytest.fail(f"it stayed at {state}")


def control(url, **controls):
    """Posts controls, and returns the first state that shows them."""
    call(f"{url}api/control", controls)
    return settled(url)


def settled(url):
    return wait_for(url, lambda state: state["controls_taken"] == state["controls_posted"])


def withhold(run, step):
    """Takes away a step's models, and returns a function that lets them arrive."""
    models = list(run.glob(f"exports/*/step-{step}.onnx"))
    for model in models:
        model.rename(model.with_suffix(".away"))
    return lambda: [model.with_suffix(".away").rename(model) for model in models]
