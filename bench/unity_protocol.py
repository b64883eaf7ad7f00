"""Checks the stand-in Unity game against the official client, and times an exchange beside it.

    uv venv --python 3.10 VENV && uv pip install --python VENV mlagents-envs==1.1.0 setuptools
    python -m bench.unity_protocol --official-python VENV/bin/python [--rounds 3]

A side's time is the processor time of the trainer's whole process, gRPC's threads included, from one set of
observations as arrays to the next. The game is another process, and is not counted.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import common, unity_game

TARGET = 0.5
AGENTS, EXCHANGES = 64, 1000
ARGUMENTS = ["--agents", str(AGENTS), "--together", "--padding", "48"]


def seconds_per_exchange(build: Path) -> float:
    from ppo_jax.config.schema import EnvConfig
    from ppo_jax.envs.opener import ForPlaying, open_env

    settings = EnvConfig(id=f"unity:{build}", kwargs={"arguments": list(ARGUMENTS)})
    with contextlib.closing(open_env(settings, ForPlaying())) as env:
        agents, began = env.buffers["Seeker"], time.process_time()
        for _ in range(EXCHANGES):
            assert agents.mask is not None and agents.decides.sum() == AGENTS
            agents.actions["action.continuous"][:] = np.sign(agents.obs["obs.1"][:, :1])
            agents.actions["action.discrete"][:] = agents.mask.argmax(1)[:, None]
            env.step()
        return (time.process_time() - began) / EXCHANGES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--official-python", required=True, help="that of a venv with mlagents-envs")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        build = unity_game.write_build(Path(folder))
        official = [args.official_python, str(Path(__file__).with_name("unity_official.py")), str(build)]
        subprocess.run(official, check=True)
        turns = [
            (
                common.in_fresh_process(seconds_per_exchange, build),
                json.loads(subprocess.check_output([*official, str(EXCHANGES), *ARGUMENTS]).splitlines()[-1]),
            )
            for _ in range(args.rounds)
        ]
    ours, theirs = (common.spread([1000 * x for x in seconds]) for seconds in zip(*turns, strict=True))
    shown = ["{median:.2f} ({low:.2f} to {high:.2f})".format(**spread) for spread in (ours, theirs)]
    ratio = ours["median"] / theirs["median"]
    print(common.table(["ppo_jax, ms", "mlagents-envs", "ratio"], [[*shown, f"{ratio:.2f}"]]))
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
