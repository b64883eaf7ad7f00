"""Reads the event files back with TensorBoard's own loaders."""

import os
import shutil
import subprocess
import time

import grpc
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.context import RequestContext
from tensorboard.data import grpc_provider
from tensorboard.plugins.hparams import metadata
from tensorboard_data_server import server_binary

from ppo_jax.config.schema import Config
from ppo_jax.loggers.jsonl import RunLogs

# The checkpoint that each start restores, and the steps that it then logs before it dies.
LIVES = [(0, [10, 20, 30, 40]), (20, [30]), (10, []), (10, [20, 30, 40, 50]), (0, [10]), (10, [20])]


def live(run_dir, start, steps, value, config=None):
    logs = RunLogs(run_dir, config or Config(), start)
    for step in steps:
        logs.metrics({"step": step, "episode_return": value, "elapsed_seconds": step / 10})
        logs.evaluation({"step": step, "episode_return": -value, "elapsed_seconds": step / 10})
    logs.close()


def lives(run_dir):
    """Yields the curve that is right after each life. A point's value tells which life wrote it."""
    expected = []
    for value, (start, steps) in enumerate(LIVES, start=1):
        live(run_dir, start, steps, value)
        expected = [point for point in expected if point[0] <= start] + [(step, value) for step in steps]
        yield expected


def reader(run_dir):
    return EventAccumulator(str(run_dir / "tensorboard"), size_guidance={"tensors": 0})


def curve(accumulator, tag="episode/episode_return"):
    return [(event.step, event.tensor_proto.float_val[0]) for event in accumulator.Reload().Tensors(tag)]


def test_one_curve_after_every_restart(tmp_path):
    running = reader(tmp_path)
    for expected in lives(tmp_path):
        assert curve(running) == curve(reader(tmp_path)) == expected
        assert curve(running, "eval/episode_return") == [(step, -value) for step, value in expected]
        files = list((tmp_path / "tensorboard").iterdir())
        assert len(files) <= 2
        raw = [
            event.step
            for path in files
            for event in LegacyEventFileLoader(str(path)).Load()
            if any(value.tag == "episode/episode_return" for value in event.summary.value)
        ]
        assert raw == [step for step, _ in expected]


def test_a_running_fast_loader_follows_restarts(tmp_path):
    if not os.access(server_binary() or "", os.X_OK):
        pytest.skip("TensorBoard has no fast loader for this platform")
    port_file = tmp_path / "port"
    options = ["--host=127.0.0.1", "--port=0", f"--port-file={port_file}", "--reload=1", "--die-after-stdin"]

    def eventually(read, expected):
        for _ in range(600):
            if read() == expected:
                break
            time.sleep(0.05)
        assert read() == expected

    with subprocess.Popen([server_binary(), f"--logdir={tmp_path}", *options], stdin=subprocess.PIPE):
        eventually(lambda: port_file.exists() and port_file.read_text().endswith("\n"), True)
        address = f"127.0.0.1:{int(port_file.read_text())}"
        with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
            provider = grpc_provider.GrpcDataProvider(address, grpc_provider.make_stub(channel))

            def shown():
                runs = provider.read_scalars(
                    RequestContext(), experiment_id="", plugin_name="scalars", downsample=99
                )
                tag = "episode/episode_return"
                return {run: [(p.step, p.value) for p in tags.get(tag, [])] for run, tags in runs.items()}

            for life, expected in enumerate(lives(tmp_path)):
                if life in (0, 2, 5):  # it also misses whole lives
                    eventually(shown, {"tensorboard": expected})


def test_a_kill_between_the_new_file_and_emptying_the_old(tmp_path):
    live(tmp_path, 0, [10, 20, 30], 1)
    (old,) = (tmp_path / "tensorboard").iterdir()
    content = old.read_bytes()
    live(tmp_path, 20, [], 2)
    old.write_bytes(content)
    assert curve(reader(tmp_path)) == [(10, 1), (20, 1)]


def test_a_lost_directory_is_rebuilt_with_training_time(tmp_path):
    live(tmp_path, 0, [10, 20], 1)
    shutil.rmtree(tmp_path / "tensorboard")
    live(tmp_path, 20, [50], 2)
    accumulator = reader(tmp_path)
    assert curve(accumulator) == [(10, 1), (20, 1), (50, 2)]
    times = [event.wall_time for event in accumulator.Tensors("episode/episode_return")]
    assert [moment - times[0] for moment in times] == pytest.approx([0, 1, 4], abs=1e-3)


def test_tags_are_grouped_and_nulls_left_out(tmp_path):
    logs = RunLogs(tmp_path, Config(), 0)
    keys = [
        "iteration",
        "value_loss",
        "approx_kl",
        "steps_per_second",
        "env/fed",
        "cat/entropy",
        "cat/env/fed",
    ]
    logs.metrics({"step": 2**40, "episode_return": None, "grad_norm": float("nan")} | dict.fromkeys(keys, 1))
    accumulator = reader(tmp_path).Reload()
    assert set(accumulator.PluginTagToContent("scalars")) == {
        *["loss/value_loss", "update/approx_kl", "time/steps_per_second"],
        *["env/fed", "loss/cat/entropy", "env/cat/fed"],
    }
    assert curve(accumulator, "env/fed") == [(2**40, 1)]
    logs.close()


def test_hyperparameters_are_the_latest_settings(tmp_path):
    live(tmp_path, 0, [10], 1, Config(total_steps=10))
    live(tmp_path, 10, [20], 1, Config(total_steps=20, network={"hidden": [8, 8], "shared": True}))
    content = reader(tmp_path).Reload().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    assert found["total_steps"].number_value == 20
    assert found["network.hidden"].string_value == "[8, 8]"
    assert found["network.shared"].bool_value is True
