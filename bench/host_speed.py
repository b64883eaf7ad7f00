"""Env steps a second on Gymnasium's own envs at RL Zoo's settings, beside Stable-Baselines3.

    python -m bench.host_speed [--rounds 3] [--envs CartPole-v1 ...]

Both train for the same number of steps, in turns, each in a fresh process. Start-up is left out.
Peak memory is that of the trainer's process, start-up included, without any workers.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench import common

TARGETS = {"CartPole-v1": 12.0, "LunarLander-v3": 3.0}  # times Stable-Baselines3
PACKAGES = {"LunarLander-v3": ("Box2D",)}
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


class Figures(NamedTuple):
    """What one trainer did in one run."""

    steps_per_second: float
    peak_mib: float | None


def ppo_jax(env_id: str) -> Figures:
    import ppo_jax as pj
    from ppo_jax.importers.rl_zoo import convert

    settings = convert.convert(env_id, ZOO[env_id]).settings
    settings["env"]["id"] = f"gymnasium:{env_id}"  # also where there is a JAX version
    config = pj.Config(**settings, eval={"enabled": False})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        pj.Trainer(None, config, folder).run()
        figures = json.loads(Path(folder, "run.json").read_bytes())["last_start"]
    return Figures(figures["steps"] / figures["train_seconds"], common.peak_memory()["host_mib"])


def stable_baselines3(env_id: str) -> Figures:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    settings = dict(ZOO[env_id])
    steps = settings.pop("n_timesteps")
    envs = make_vec_env(env_id, settings.pop("n_envs"))
    model = PPO("MlpPolicy", envs, seed=0, **settings)
    began = time.perf_counter()
    model.learn(steps)
    return Figures(model.num_timesteps / (time.perf_counter() - began), common.peak_memory()["host_mib"])


def _summary(runs: Sequence[Figures]) -> dict[str, float]:
    """Returns the spread of the speeds, and the highest peak."""
    speeds = common.spread([run.steps_per_second for run in runs])
    return speeds | {"peak_mib": max(run.peak_mib or 0 for run in runs)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--envs", nargs="+", choices=ZOO, default=list(ZOO))
    arguments = parser.parse_args()
    needed = ["stable_baselines3", *(name for env_id in arguments.envs for name in PACKAGES.get(env_id, ()))]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(f'{missing[0]} is missing. Run: pip install ".[box2d]" stable-baselines3')
    results, rows, missed = {}, [], []
    for env_id in arguments.envs:
        turns = [
            [common.in_fresh_process(f, env_id) for f in (ppo_jax, stable_baselines3)]
            for _ in range(arguments.rounds)
        ]
        ours, theirs = map(_summary, zip(*turns, strict=True))
        ratio = ours["median"] / theirs["median"]
        results[env_id] = {"ppo_jax": ours, "stable_baselines3": theirs}
        shown = ["{median:,.0f} ({low:,.0f} to {high:,.0f})".format(**speed) for speed in (ours, theirs)]
        peaks = f"{ours['peak_mib']:,.0f} and {theirs['peak_mib']:,.0f} MiB"
        rows.append([env_id, *shown, f"{ratio:.2f}", peaks])
        missed += [env_id] * (ratio < TARGETS[env_id])
    print(
        common.table(["env", "ppo_jax, steps/s", "Stable-Baselines3", "ratio", "peak memory of each"], rows)
    )
    common.write_json(common.RESULTS / "host_speed.json", {"machine": common.machine(), "envs": results})
    for env_id in missed:
        print(f"MISSED {env_id}: the target is {TARGETS[env_id]:g} times.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
