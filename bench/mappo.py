"""Trains JaxMARL's MAPPO and ppo_jax in turn on JaxMARL's simple_spread, for the same steps and seeds.

    pip install jaxmarl distrax hydra-core
    python -m bench.mappo PATH_OF_A_CLONE_OF_JAXMARL

Each has its own default settings. A score is one agent's mean return in the last twentieth of training, and a
time is that of the whole job in a new process, compiling included. ppo_jax also evaluates, saves and exports.
"""

import argparse
import contextlib
import io
import os
import runpy
import sys
import tempfile
import time
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj
from bench import common
from ppo_jax.config.yaml import read_yaml
from ppo_jax.run.logs import METRICS, read_rows

SEEDS = (0, 1, 2)
_SCORED_SHARE = 0.05


class SimpleSpread(pj.MultiAgentEnv):
    """JaxMARL's env, with its agents in one group."""

    def __init__(self) -> None:
        import jaxmarl

        env: Any = jaxmarl.make("MPE_simple_spread_v3")
        self._env = env
        shape, choices = env.observation_space(env.agents[0]).shape, env.action_space(env.agents[0]).n
        spaces = gym.spaces.Box(-np.inf, np.inf, shape), gym.spaces.Discrete(choices)
        self.behaviors = {"agent": pj.Behavior(*spaces, env.num_agents)}
        self.max_episode_steps = env.max_steps + 1  # which is when its `done` comes

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, dict[str, pj.TimeStep]]:
        obs, state = self._env.reset(key)
        return state, {"agent": pj.TimeStep(self._stacked(obs), group=1)}

    def step(
        self, key: jax.Array, state: Any, action: Any, params: Any
    ) -> tuple[Any, dict[str, pj.TimeStep]]:
        actions = dict(zip(self._env.agents, action["agent"], strict=True))
        obs, after, rewards, *_ = self._env.step_env(key, state, actions)
        after = after.replace(done=jnp.broadcast_to(after.done, jnp.shape(state.done)))
        return after, {"agent": pj.TimeStep(self._stacked(obs), self._stacked(rewards))}

    def _stacked(self, by_agent: Mapping[str, jax.Array]) -> jax.Array:
        return jnp.stack([by_agent[agent] for agent in self._env.agents])


def _score(returns: list[float]) -> float:
    return float(np.mean(returns[-max(round(_SCORED_SHARE * len(returns)), 1) :]))


def ours(steps: int, seed: int, critic: str) -> float:
    env = SimpleSpread()
    config = pj.Config(total_steps=steps, seed=seed, ppo={"critic": critic})
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.environ["XDG_CACHE_HOME"] = folder  # so that nothing is compiled already
        pj.Trainer(env, config, run := Path(folder, "run")).run()
        return _score([x for row in read_rows(run / METRICS) if (x := row["episode_return"]) is not None])


def theirs(steps: int, seed: int, clone: Path) -> float:
    """Runs its script unchanged. What that would send to Weights & Biases is kept here instead."""
    logged: list[dict[str, Any]] = []
    sys.modules["wandb"] = types.SimpleNamespace(log=logged.append)  # type: ignore[assignment]
    folder = clone / "baselines/MAPPO"
    config: Any = read_yaml((folder / "config/mappo_homogenous_rnn_mpe.yaml").read_bytes())[0]
    config["TOTAL_TIMESTEPS"] = steps
    with contextlib.redirect_stdout(io.StringIO()):
        train = runpy.run_path(str(folder / "mappo_rnn_mpe.py"))["make_train"](config)
    jax.block_until_ready(jax.jit(train)(jax.random.PRNGKey(seed)))
    jax.effects_barrier()
    agents = config["NUM_ACTORS"] // config["NUM_ENVS"]  # by which its log multiplies the return
    return _score([float(row["returns"]) / agents for row in sorted(logged, key=lambda row: row["env_step"])])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--steps", type=int, default=500_000)
    args = parser.parse_args()
    jobs: dict[str, tuple[Any, object]] = {
        "JaxMARL's MAPPO": (theirs, args.clone),
        "ppo_jax": (ours, "auto"),
        "ppo_jax with `ppo.critic=own`": (ours, "own"),
    }
    scores, seconds = ({name: list[float]() for name in jobs} for _ in range(2))
    for seed in SEEDS:
        for name, (train, argument) in jobs.items():
            began = time.perf_counter()
            scores[name].append(common.in_fresh_process(train, args.steps, seed, argument))
            seconds[name].append(time.perf_counter() - began)
            print(f"{name}, seed {seed}: {scores[name][-1]:.2f} in {seconds[name][-1]:.0f} s", flush=True)
    rows = [
        [name, ", ".join(f"{x:.2f}" for x in scores[name]), f"{np.median(seconds[name]):.0f}"]
        for name in jobs
    ]
    print(common.table(["", "Return, by seed", "Seconds, median"], rows))
    print(common.machine()["processor"])
    peer, own = list(jobs)[:2]
    return int(np.mean(scores[own]) < np.mean(scores[peer]) or sum(seconds[own]) > sum(seconds[peer]))


if __name__ == "__main__":
    sys.exit(main())
