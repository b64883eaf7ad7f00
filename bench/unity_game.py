"""A stand-in for a Unity build: a small game that speaks ML-Agents' protocol. It imports nothing of ppo_jax.

    python -m bench.unity_game --mlagents-port N [options]    # as a trainer launches a build
    python -m bench.unity_game --model FILE.onnx [options]    # as the shipped game runs a model

Each agent walks along a line to a target, and is paid for arriving with the key that its cue shows. Agent i
decides at every (1 + i % 3)th tick, and one that arrives begins again after a pause. The protobuf encoding is
written out here, so that it shares nothing with the trainer's. `bench.unity_protocol` checks it against the
official client.
"""

import argparse
import contextlib
import io
import json
import math
import os
import random
import shlex
import struct
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from bench.unity_sensors import PICTURES, Package, Picture, Sent, Vector

TIME_LIMIT, KEYS = 40, 3
ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le
FAULTS = ("crash", "hang", "stop", "nonsense", "nan", "short", "version")


def write_build(folder: Path, module: str = "bench.unity_game") -> Path:
    """Writes an executable that starts a game, under a name that ML-Agents takes for a Linux build."""
    path = folder / "Seek.x86_64"
    command = ["env", f"PYTHONPATH={Path(__file__).parents[1]}", sys.executable, "-Pm", module]
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
    return path


def varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, value: Any) -> bytes:
    """Encodes a field by the type of its value. A list holds packed integers."""
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value) if value else b""
    data = b"".join(map(varint, value)) if isinstance(value, list) else value
    data = data.encode() if isinstance(data, str) else data
    return varint(number << 3 | 2) + varint(len(data)) + data


def read_varint(stream: io.BytesIO) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte & 127 | read_varint(stream) << 7


def read(data: bytes, *path: int) -> list[Any]:
    """Returns the values at a path of field numbers, each an integer or bytes."""
    stream, values = io.BytesIO(data), list[Any]()
    while stream.tell() < len(data):
        number, kind = divmod(read_varint(stream), 8)
        value = read_varint(stream) if kind == 0 else stream.read(4 if kind == 5 else read_varint(stream))
        if number == path[0]:
            values += read(value, *path[1:]) if path[1:] and isinstance(value, bytes) else [value]
    return values


def floats(values: list[float]) -> bytes:
    return field(1, struct.pack(f"<{len(values)}f", *values))


def observation(name: str, sent: Sent) -> bytes:
    content = field(2, 1) + field(3, sent.pngs) if sent.pngs else field(4, floats(sent.floats))
    content += field(5, sent.channel_map) if sent.channel_map else b""
    return (
        field(1, sent.shape) + content + field(6, sent.axis_kinds) + field(7, sent.is_goal) + field(8, name)
    )


@dataclass
class Agent:
    id: int
    behavior: str
    team: int
    period: int
    x: float = 0.0
    target: float = 0.0
    cue: int = 0
    forbidden: int = 0
    age: int = 0  # in ticks. It is negative during a pause.
    move: float = 0.0
    key: int = 0
    reward: float = 0.0  # since its last entry in a message
    group: int = 0
    group_reward: float = 0.0
    episode_return: float = 0.0
    nan_from: float = math.inf  # the age from which its vector sensor gives NaN


class Game:
    """A Game holds the agents, and the entries that wait for the next message."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.random, self.time_scale = options, random.Random(0), 1.0
        self.package = Package(options.package, options.checkout)
        self.parameters: dict[str, Any] = {}
        self.done_ids: list[int] = []  # of the agents whose ending a model has yet to see
        self.returns: list[float] = []
        self.reset()

    def reset(self) -> None:
        count, has_teams = self.options.agents, self.options.teams
        self.agents = [
            Agent(
                i + 1,
                "Seeker",
                i % 2 * has_teams,
                1 if self.options.together else 1 + i // (1 + has_teams) % 3,
                group=(i + 1) * has_teams,  # each racer is a group of one
            )
            for i in range(count)
        ]
        self.decisions = 0
        self.ticks, self.next_id, self.side_channels = 0, count + 1, b""
        self.entries: dict[str, list[bytes]] = {}
        self.asking: dict[str, list[Agent]] = {}
        for agent in self.agents:
            self.begin(agent, pause=0)

    def begin(self, agent: Agent, pause: int) -> None:
        spread = self.parameters.get("spread", lambda: 1.0)()
        agent.x, agent.target = 0.0, self.random.choice([-1, 1]) * self.random.uniform(0.4, 1) * spread
        agent.cue, agent.forbidden = self.random.sample(range(KEYS), 2)
        agent.age, agent.move, agent.key, agent.episode_return = -pause, 0.0, agent.cue, 0.0
        turns_nan = self.ticks and self.options.nan_share and self.random.random() < self.options.nan_share
        agent.nan_from = self.random.randrange(3) if turns_nan else math.inf

    def sensors(self, agent: Agent) -> list[Picture | Vector]:
        """Returns an agent's sensors, sorted by name."""
        vector = [agent.target - agent.x, agent.x] + [0.0] * self.options.padding
        if agent.age >= agent.nan_from:
            vector[1] = math.nan
        own = Vector("VectorSensor", [len(vector)], vector)
        if self.options.picture:
            return [
                Picture(self.options.picture, agent.cue, agent.age == 0, not self.options.uncompressed),
                own,
            ]
        if agent.behavior == self.options.goal:
            return [
                Vector("Goal", [KEYS], [float(agent.cue == key) for key in range(KEYS)], is_goal=True),
                own,
            ]
        return [Vector("Buffer", [2, KEYS], [float(agent.cue == key) for key in range(2 * KEYS)]), own]

    def entry(self, agent: Agent, done: bool = False, truncated: bool = False) -> None:
        data = field(7, agent.reward) + field(8, done) + field(9, truncated) + field(10, agent.id)
        data += b"" if done else field(11, [key == agent.forbidden for key in range(KEYS)])
        data += b"".join(field(13, observation(x.name, x.sent(self.package))) for x in self.sensors(agent))
        data += field(14, agent.group) + field(15, agent.group_reward)
        agent.reward = agent.group_reward = 0.0
        key = f"{agent.behavior}?team={agent.team}"
        self.entries.setdefault(key, []).append(data)
        if not done:
            self.asking.setdefault(key, []).append(agent)

    def end(self, agent: Agent, truncated: bool) -> None:
        self.entry(agent, True, truncated)
        self.returns.append(agent.episode_return)
        self.done_ids.append(agent.id)
        payload = struct.pack("<i", 12) + b"Seek/Arrived" + struct.pack("<fi", not truncated, 0)
        self.side_channels += STATISTICS + struct.pack("<i", len(payload)) + payload
        pause = 0 if self.options.teams or self.options.together else self.random.randrange(3)
        if pause:  # an agent that is disabled and enabled again has a new id
            agent.id, self.next_id = self.next_id, self.next_id + 1
        self.begin(agent, pause)

    def run_until_asked(self) -> None:
        """Plays ticks until some agent asks for a decision."""
        while True:
            for agent in self.agents:
                if agent.age >= 0 and agent.age % agent.period == 0:
                    self.entry(agent)
            if self.asking:
                return
            self.tick()

    def tick(self) -> None:
        self.ticks += 1
        if self.ticks == self.options.late:
            self.agents.append(late := Agent(10**6, "Late Comer", 0, 2, age=-1))
            self.begin(late, pause=1)
        for _ in range(min(4, self.options.grow_to - len(self.agents))):
            self.agents.append(newcomer := Agent(2 * 10**6 + len(self.agents), "Seeker", 0, 3))
            self.begin(newcomer, pause=1)
        # The usual fault: a speed that is applied once a frame, and so follows the time scale.
        speed = 0.1 * (self.time_scale / 20 if self.options.frame_dependent else 1)
        for agent in self.agents:
            agent.age += 1
            agent.x = max(-1.5, min(1.5, agent.x + speed * agent.move))
        for index, agent in enumerate(self.agents):
            if agent.age <= 0:
                continue
            has_arrived = abs(agent.target - agent.x) < 0.15
            gain = (1.0 if agent.key == agent.cue else 0.2) if has_arrived else -0.02
            agent.reward, agent.episode_return = agent.reward + gain, agent.episode_return + gain
            if has_arrived and self.options.teams and agent.behavior == "Seeker":
                rival = self.agents[index ^ 1]
                agent.group_reward, rival.group_reward = 1.0, -1.0
                self.end(rival, truncated=False)
            if has_arrived or agent.age >= TIME_LIMIT:
                self.end(agent, truncated=not has_arrived)

    def act(self, key: str, actions: list[tuple[float, int]]) -> None:
        for agent, (move, choice) in zip(self.asking.pop(key), actions, strict=True):
            assert -1 <= move <= 1 and choice in range(KEYS) and choice != agent.forbidden, (move, choice)
            agent.move, agent.key = move, choice
        self.decisions += len(actions)

    def apply_side_channels(self, data: bytes) -> Iterator[dict[str, Any]]:
        """Applies the settings and the parameters that the trainer sent, and yields each."""
        while data:
            channel, size = struct.unpack_from("<16si", data)
            payload, data = data[20 : 20 + size], data[20 + size :]
            (first,) = struct.unpack_from("<i", payload)
            if channel == ENGINE and first == 2:
                (self.time_scale,) = struct.unpack_from("<f", payload, 4)
                yield {"time_scale": self.time_scale}
            elif channel == PARAMETERS:
                name, rest = payload[4 : 4 + first].decode(), payload[4 + first :]
                numbers = struct.unpack("<4xf", rest) * 2 if len(rest) == 8 else struct.unpack("<12xff", rest)
                draw = self.random.gauss if rest[8:9] == b"\1" else self.random.uniform
                self.parameters[name] = lambda draw=draw, numbers=numbers: draw(*numbers)
                yield {name: numbers}


def step_message(game: Game, described: set[str]) -> bytes:
    """Returns the game's waiting entries as an output, with a description of each new behavior."""
    lists = b"".join(
        field(2, field(1, key) + field(2, b"".join(field(1, entry) for entry in entries)))
        for key, entries in game.entries.items()
    )
    actions = field(1, 1) + field(2, 1) + field(3, [KEYS])
    new = b"".join(
        field(5, field(7, key) + field(9, actions)) for key in game.entries if key not in described
    )
    message = field(1, lists + field(3, game.side_channels)) + (field(2, new) if new else b"")
    described.update(game.entries)
    game.entries, game.side_channels = {}, b""
    return message


def with_fault(fault: str, request: bytes) -> bytes:
    """Returns what the game sends in place of a request, if it sends anything."""
    if fault == "crash":
        print("NullReferenceException in Seeker.FixedUpdate", flush=True)
        os._exit(3)
    if fault == "hang":
        time.sleep(3600)
    if fault == "stop":
        return field(1, field(1, 400))
    sensor = field(6, [1]) + field(8, "VectorSensor")
    start = request.index(sensor) - 8  # the vector sensor's two floats
    if fault == "nan":
        return request[:start] + struct.pack("<f", float("nan")) + request[start + 4 :]
    if fault == "short":  # one float, and then padding that a reader skips
        return (
            request[: start - 1] + b"\4" + request[start : start + 4] + b"\x78\x01" * 2 + request[start + 8 :]
        )
    return b"\xff" * 9


def train(game: Game, options: argparse.Namespace) -> None:
    """Plays with the trainer's actions, until it ends the session."""
    unlimited = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    eager = [(f"grpc.{name}_reconnect_backoff_ms", 100) for name in ("initial", "min", "max")]
    channel = grpc.insecure_channel(f"127.0.0.1:{options.mlagents_port}", unlimited + eager)
    call = channel.unary_unary("/communicator_objects.UnityToExternalProto/Exchange")
    ok, described = field(1, field(1, 200)), set[str]()
    capabilities = b"".join(field(number, True) for number in range(1, 8))
    version = "2.0.0" if options.fault == "version" else "1.5.0"
    hello = field(1, "Seek") + field(2, version) + field(7, options.package) + field(8, capabilities)
    seed = sum(read(call(ok + field(2, field(2, hello)), wait_for_ready=True, timeout=60), 3, 2, 1))
    game.random.seed(seed)
    if options.seeds:
        with open(options.seeds, "a") as seeds:
            print(seed, file=seeds)
    reply, exchanges = call(ok), 0
    while read(reply, 1, 1) == [200] and read(reply, 3, 1, 4) != [2]:
        for setting in game.apply_side_channels(b"".join(read(reply, 3, 1, 5))):
            if options.report:
                with open(options.report, "a") as report:
                    print(json.dumps(setting), file=report)
        if read(reply, 3, 1, 4) == [1]:
            game.reset()
        else:
            for entry in read(reply, 3, 1, 1):
                if actions := read(entry, 2, 1):
                    chosen = [(struct.unpack("<f", read(x, 6)[0])[0], read(x, 7)[0][0]) for x in actions]
                    game.act(read(entry, 1)[0].decode(), chosen)
            assert not game.asking, "an agent got no action"
            game.tick()
        game.run_until_asked()
        request, exchanges = ok + field(2, step_message(game, described)), exchanges + 1
        reply = call(with_fault(options.fault, request) if exchanges == options.fault_at else request)
    if options.count:
        Path(options.count).write_text(str(game.decisions))


def load_model(path: str, package: Package) -> Any:
    """Returns a session for a model, unless the package's importer would misread it."""
    import onnx
    import onnxruntime

    for node in onnx.load(path).graph.node if package.has_barracuda else ():
        assert node.op_type not in ("Shape", "ReduceSum", "GreaterOrEqual"), f"Barracuda: {node.op_type}"
    return onnxruntime.InferenceSession(path)


def infer(game: Game, options: argparse.Namespace, episodes: int = 200) -> float:
    """Plays with a model as ML-Agents does, and returns the mean return.

    The model also runs for an agent that is done, on zeros, and its output is that agent's next memory.
    """
    import numpy as np

    session, memories = load_model(options.model, game.package), dict[int, Any]()
    shapes = {x.name: x.shape[1:] for x in session.get_inputs()}

    def run(ids: list[int], inputs: dict[str, Any]) -> dict[str, Any]:
        if "recurrent_in" in shapes:
            inputs["recurrent_in"] = [memories.get(x, np.zeros(shapes["recurrent_in"])) for x in ids]
        results = session.run(None, {name: np.array(x, np.float32) for name, x in inputs.items()})
        outputs = {x.name: result for x, result in zip(session.get_outputs(), results, strict=True)}
        memories.update(zip(ids, outputs.get("recurrent_out", ()), strict=False))
        return outputs

    while len(game.returns) < episodes:
        game.run_until_asked()
        while game.done_ids:
            memories.pop(done := game.done_ids.pop(), None)
            run([done], {name: np.full((1, *x), name == "action_masks") for name, x in shapes.items()})
        for key, agents in list(game.asking.items()):
            columns = zip(*(game.sensors(agent) for agent in agents), strict=True)
            inputs = {f"obs_{i}": [x.fed(game.package) for x in column] for i, column in enumerate(columns)}
            inputs["action_masks"] = [np.arange(KEYS) != agent.forbidden for agent in agents]
            outputs = run([agent.id for agent in agents], inputs)
            moves, keys = (
                outputs[f"deterministic_{kind}_actions"][:, 0] for kind in ("continuous", "discrete")
            )
            game.act(key, list(zip(moves.tolist(), keys.tolist(), strict=True)))
        game.tick()
    return sum(game.returns) / len(game.returns)


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    flags.add_argument("--mlagents-port", type=int, default=5004)
    flags.add_argument("--model", help="play this model, and print the mean return")
    flags.add_argument("--agents", type=int, default=12)
    flags.add_argument("--padding", type=int, default=0, help="more values in the vector sensor")
    flags.add_argument("--together", action="store_true", help="all agents decide at every tick")
    flags.add_argument("--package", default="4.0.0", help="the version of com.unity.ml-agents to act as")
    flags.add_argument("--checkout", action="store_true", help="a git checkout from after that version")
    flags.add_argument("--picture", choices=PICTURES, help="show the cue in this, and not in a buffer sensor")
    flags.add_argument("--goal", metavar="BEHAVIOR", help="show this behavior its cue in a goal signal")
    flags.add_argument("--camera", action="store_const", dest="picture", const="camera")
    flags.add_argument("--uncompressed", action="store_true", help="send the picture as floats, not as PNGs")
    flags.add_argument("--teams", action="store_true", help="pairs of agents race, for a group reward")
    flags.add_argument("--grow-to", type=int, default=0, help="more agents join until there are so many")
    flags.add_argument("--count", help="a file that gets the number of decisions since the last reset")
    flags.add_argument("--late", type=int, help="the tick at which a second behavior appears")
    flags.add_argument(
        "--frame-dependent", action="store_true", help="walk more slowly at a lower time scale"
    )
    flags.add_argument("--fault", choices=FAULTS)
    flags.add_argument("--fault-at", type=int, help="the exchange at which the fault happens")
    flags.add_argument(
        "--nan-share",
        type=float,
        default=0,
        help="the share of episodes in which a sensor turns NaN for good",
    )
    flags.add_argument("--seeds", help="a file that gets a line with the seed of each start")
    flags.add_argument(
        "--report", help="a file that gets the time scale and the parameters, as lines of JSON"
    )
    return flags


def main(game: type[Game] = Game) -> None:
    options, _ = parser().parse_known_args()  # the rest are Unity's own
    if options.model:
        return print(infer(game(options), options))
    with contextlib.suppress(grpc.RpcError):  # a build quits when its trainer is gone
        train(game(options), options)


if __name__ == "__main__":
    main()
