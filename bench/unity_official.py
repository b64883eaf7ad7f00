"""Drives the stand-in game with mlagents-envs, for `bench.unity_protocol`. It runs in a venv without ppo_jax.

Given a build, it checks each feature of the protocol. Given also a number of exchanges and the game's
arguments, it prints the processor seconds of one exchange.
"""

import contextlib
import json
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc._server
import numpy as np
from mlagents_envs.base_env import ActionTuple
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.side_channel.engine_configuration_channel import EngineConfigurationChannel
from mlagents_envs.side_channel.environment_parameters_channel import EnvironmentParametersChannel
from mlagents_envs.side_channel.stats_side_channel import StatsSideChannel


def listen_on_loopback() -> None:
    """Keeps the official client, which binds every interface, to this machine."""
    add_port = grpc._server._Server.add_insecure_port
    grpc._server._Server.add_insecure_port = lambda server, x: add_port(
        server, x.replace("[::]", "127.0.0.1")
    )


def launch(build: str, arguments: list[str], channels: list[Any]) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return UnityEnvironment(build, base_port=port, additional_args=arguments, side_channels=channels)


def check(build: str, report: Path, camera: bool) -> None:
    """Plays the game's best policy, which needs every sensor to be read as the game means it."""
    engine, parameters, statistics = (
        EngineConfigurationChannel(),
        EnvironmentParametersChannel(),
        StatsSideChannel(),
    )
    engine.set_configuration_parameters(time_scale=7)
    parameters.set_uniform_sampler_parameters("spread", 0.5, 0.75, seed=1)
    arguments = ["--late", "30", "--report", str(report)] + ["--camera"] * camera
    last_rewards, counts = [], set()
    with contextlib.closing(launch(build, arguments, [engine, parameters, statistics])) as env:
        env.reset()
        assert list(env.behavior_specs) == ["Seeker?team=0"]
        for _ in range(100):
            for name in env.behavior_specs:
                asking, ended = env.get_steps(name)
                last_rewards += list(ended.reward)
                counts.add(len(asking))
                if len(asking):
                    cues = (asking.obs[0].mean((2, 3)) if camera else asking.obs[0][:, 0]).argmax(1)
                    assert asking.action_mask[0].sum() == len(asking)
                    assert not asking.action_mask[0][np.arange(len(asking)), cues].any()
                    env.set_actions(name, ActionTuple(np.sign(asking.obs[1][:, :1]), cues[:, None]))
            env.step()
        assert list(env.behavior_specs) == ["Seeker?team=0", "Late Comer?team=0"]
    assert len(last_rewards) > 100 and min(last_rewards) > 0.9 and len(counts) > 3
    assert {value for value, _ in statistics.get_and_reset_stats()["Seek/Arrived"]} == {1}
    assert list(map(json.loads, report.read_text().splitlines())) == [
        {"time_scale": 7},
        {"spread": [0.5, 0.75]},
    ]


def check_teams(build: str) -> None:
    """Has team 1 stand still, so that it loses every race."""
    with contextlib.closing(launch(build, ["--teams"], [StatsSideChannel()])) as env:
        env.reset()
        group_rewards: dict[str, set[float]] = {name: set() for name in env.behavior_specs}
        for _ in range(50):
            for name in group_rewards:
                asking, ended = env.get_steps(name)
                group_rewards[name].update(ended.group_reward)
                if len(asking):
                    moves = np.sign(asking.obs[1][:, :1]) * name.endswith("0")
                    env.set_actions(name, ActionTuple(moves, asking.action_mask[0].argmin(1)[:, None]))
            env.step()
    assert group_rewards == {"Seeker?team=0": {1}, "Seeker?team=1": {-1}}


def seconds_per_exchange(build: str, exchanges: int, arguments: list[str]) -> float:
    with contextlib.closing(launch(build, arguments, [StatsSideChannel()])) as env:
        env.reset()
        began = time.process_time()
        for _ in range(exchanges):
            asking, _ = env.get_steps("Seeker?team=0")
            moves, keys = np.sign(asking.obs[1][:, :1]), asking.action_mask[0].argmin(1)[:, None]
            env.set_actions("Seeker?team=0", ActionTuple(moves, keys))
            env.step()
        return (time.process_time() - began) / exchanges


def main() -> None:
    listen_on_loopback()
    build, *timing = sys.argv[1:]
    if timing:
        print(seconds_per_exchange(build, int(timing[0]), timing[1:]))
        return
    with tempfile.TemporaryDirectory() as folder:
        for camera in (False, True):
            check(build, Path(folder, f"{camera}.jsonl"), camera)
    check_teams(build)
    print("mlagents-envs plays the stand-in game.")


if __name__ == "__main__":
    main()
