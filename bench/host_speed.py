"""Env steps a second on Gymnasium's own envs at RL Zoo's settings, beside Stable-Baselines3.

    python -m bench.host_speed [--rounds 3]

Both train for the same number of steps, in turns, each in a fresh process. Start-up is left out.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench import common

TARGET = 3.0
ZOO: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "n_timesteps": 51_200,
        "n_envs": 8,
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": 1e-3,
    },
    "LunarLander-v3": {
        "n_timesteps": 65_536,
        "n_envs": 16,
        "n_steps": 1024,
        "batch_size": 64,
        "n_epochs": 4,
        "gamma": 0.999,
        "gae_lambda": 0.98,
        "ent_coef": 0.01,
    },
}


def ppo_jax(env_id: str) -> float:
    import ppo_jax as pj
    from ppo_jax.config.rl_zoo import convert

    config = pj.Config(**convert.convert(env_id, ZOO[env_id]).settings, eval={"enabled": False})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        pj.Trainer(None, config, folder).run()
        figures = json.loads(Path(folder, "run.json").read_bytes())["last_start"]
    return figures["steps"] / figures["train_seconds"]


def stable_baselines3(env_id: str) -> float:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    settings = dict(ZOO[env_id])
    steps, envs = settings.pop("n_timesteps"), make_vec_env(env_id, settings.pop("n_envs"))
    model, began = PPO("MlpPolicy", envs, seed=0, **settings), time.perf_counter()
    model.learn(steps)
    return model.num_timesteps / (time.perf_counter() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    if not all(map(importlib.util.find_spec, ("stable_baselines3", "Box2D"))):
        parser.error('A package is missing. Run: pip install ".[box2d]" stable-baselines3')
    results, rows, missed = {}, [], []
    for env_id in ZOO:
        turns = [
            [common.in_fresh_process(f, env_id) for f in (ppo_jax, stable_baselines3)] for _ in range(rounds)
        ]
        ours, theirs = (common.spread(speeds) for speeds in zip(*turns, strict=True))
        ratio = ours["median"] / theirs["median"]
        results[env_id] = {"ppo_jax": ours, "stable_baselines3": theirs}
        shown = ["{median:,.0f} ({low:,.0f} to {high:,.0f})".format(**speed) for speed in (ours, theirs)]
        rows.append([env_id, *shown, f"{ratio:.2f}"])
        missed += [env_id] * (ratio < TARGET)
    print(common.table(["env", "ppo_jax, steps/s", "Stable-Baselines3", "ratio"], rows))
    common.write_json(common.RESULTS / "host_speed.json", {"machine": common.machine(), "envs": results})
    for env_id in missed:
        print(f"MISSED {env_id}: the target is {TARGET:g} times.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
