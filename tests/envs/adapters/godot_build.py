"""A stand-in for an exported Godot game. Each agent sees its seed and its age, and lives three steps."""

import json
import socket
import sys

given = dict(word.removeprefix("--").split("=") for word in sys.argv[1:] if "=" in word)
seed, age, count = int(given["env_seed"]) % 1000, 0, 2
connection = socket.create_connection(("127.0.0.1", int(given["port"])))
file = connection.makefile("rb")
while size := int.from_bytes(file.read(4), "little"):
    kind = json.loads(file.read(size))["type"]
    if kind == "close":
        break
    if kind == "env_info":
        actions = {"go": {"size": 2, "action_type": "discrete"}}
        reply = {"n_agents": count, "observation_space": {"obs": {"size": [2]}}, "action_space": actions}
    elif kind in ("reset", "action"):
        kind, age = ("step", (age + 1) % 3) if kind == "action" else (kind, 0)
        reply = {"obs": [{"obs": [seed, age]}] * count, "reward": [1] * count, "done": [not age] * count}
    else:
        continue
    data = json.dumps(reply | {"type": kind}).encode()
    connection.sendall(len(data).to_bytes(4, "little") + data)
