"""Helpers that run the viewer as a process, and call its routes."""

import contextlib
import json
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest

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
def viewer(source, *flags):
    with viewer_process(source, *flags) as (_, url):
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
