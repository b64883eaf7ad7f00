"""Checks over three seeds that no reward signal teaches an agent to avoid its goal, or to end early.

    python -m bench.endings [TASK ...]

The demonstrations are scripted. A score is the mean return of the final model, sampled, in 100 episodes.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import ppo_jax as pj
from bench import common
from bench.features import evaluate, quietly, train


class Line(pj.Env):
    """A step left or right costs 0.01. The right end pays 1, and with `decoy` a nearer left end pays 0.1."""

    action_space = gym.spaces.Discrete(2)
    max_episode_steps = 50

    def __init__(self, decoy: bool = False) -> None:
        self._decoy, self._start = decoy, 3 * decoy
        self._goal = self._start + 6
        self.observation_space = gym.spaces.Discrete(self._goal + 1)

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[jax.Array, pj.TimeStep]:
        return jnp.int32(self._start), pj.TimeStep(jnp.int32(self._start))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: Mapping[str, Any]
    ) -> tuple[jax.Array, pj.TimeStep]:
        cell = jnp.maximum(state + 2 * action - 1, 0)
        at_goal, at_decoy = cell == self._goal, self._decoy & (cell == 0)
        return cell, pj.TimeStep(cell, at_goal + 0.1 * at_decoy - 0.01, at_goal | at_decoy)


class Cliff(pj.Env):
    """The lowest row of a grid ends an episode, but for the start. Only its far corner pays, 1."""

    observation_space, action_space = gym.spaces.MultiDiscrete([4, 8]), gym.spaces.Discrete(4)
    max_episode_steps = 100

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[jax.Array, pj.TimeStep]:
        return jnp.zeros(2, int), pj.TimeStep(jnp.zeros(2, int))

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: Mapping[str, Any]
    ) -> tuple[jax.Array, pj.TimeStep]:
        move = jnp.array([[1, 0], [0, 1], [-1, 0], [0, -1]])[action]  # up, right, down, left
        row, column = place = jnp.clip(state + move, 0, jnp.array([3, 7]))
        ends = (row == 0) & (column > 0)
        return place, pj.TimeStep(place, 1.0 * (ends & (column == 7)), ends)


def go_right(obs: np.ndarray) -> int:
    return 1


def skirt(obs: np.ndarray) -> int:
    return 0 if obs[0] == 0 else 1 if obs[1] < 7 else 2


def balance(obs: np.ndarray) -> int:
    return int(obs @ [0.1, 0.5, 10, 2] > 0)


def topple(obs: np.ndarray) -> int:
    """Follows the pole's angle alone, and so loses it after about 40 steps."""
    return int(obs[2] > 0)


def swing(obs: np.ndarray) -> int:
    return 2 * int(obs[1] >= 0)


class Task(NamedTuple):
    env: str
    player: Callable[[np.ndarray], int]
    steps: int
    goal: float  # that every seed must reach
    cases: tuple[str, ...]


SEEDS = (10, 11, 12)
NO_BASELINE = "GAIL without its baseline"  # for comparison, so it has no goal
CASES = {
    "GAIL": "{gail: {demos: DEMOS}}",
    "GAIL with actions": "{gail: {demos: DEMOS, use_actions: true}}",
    "GAIL at strength 0.1": "{gail: {demos: DEMOS, strength: 0.1}}",
    "GAIL alone": "{gail: {demos: DEMOS}, extrinsic: {strength: 0}}",
    "GAIL alone, with actions": "{gail: {demos: DEMOS, use_actions: true}, extrinsic: {strength: 0}}",
    NO_BASELINE: "{gail: {demos: DEMOS}}",
    "curiosity": "{curiosity: {}}",
    "RND": "{rnd: {}}",
}
TASKS = {
    "line": Task(f"{{id: {__file__}:Line}}", go_right, 100_000, 0.93, tuple(CASES)),
    "decoy": Task(
        f"{{id: {__file__}:Line, kwargs: {{decoy: true}}}}", go_right, 100_000, 0.93, ("GAIL", "GAIL alone")
    ),
    "cliff": Task(f"{{id: {__file__}:Cliff}}", skirt, 100_000, 0.95, ("GAIL", "GAIL alone, with actions")),
    "mountaincar": Task("{id: MountainCar-v0}", swing, 300_000, -170, ("GAIL alone",)),
    "cartpole": Task("{id: CartPole-v1}", balance, 300_000, 475, ("GAIL", "GAIL alone")),
    "cartpole_falling": Task("{id: CartPole-v1}", topple, 300_000, 400, ("GAIL",)),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)}")
    names = parser.parse_args().tasks or list(TASKS)
    if unknown := set(names) - TASKS.keys():
        parser.error(f"There is no task {min(unknown)}.")
    rows, is_behind = [], False
    for name in names:
        task = TASKS[name]
        with tempfile.TemporaryDirectory() as scratch:
            config, demos = Path(scratch, "task.yaml"), Path(scratch, "demos.npz")
            config.write_text(f"env: {task.env}\ntotal_steps: {task.steps}\neval: {{enabled: false}}")
            player = f"{__file__}:{task.player.__name__}"
            quietly("record", player, "--env", config, "--episodes", 20, "-o", demos)
            with np.load(demos) as recorded:
                demonstrated = recorded["reward"].sum() / 20
            for index, case in enumerate(task.cases):
                overrides = [f"rewards={CASES[case].replace('DEMOS', str(demos))}", "export.history=0"]
                overrides += ["imitation.gail_baseline=false"] if case == NO_BASELINE else []
                runs = train(Path(scratch, str(index)), str(config), *overrides, seeds=SEEDS)
                scores = [evaluate(run, "--sample", "--episodes", 100)["episode_return"] for run in runs]
                is_behind |= case != NO_BASELINE and min(scores) < task.goal
                rows.append([name, f"{demonstrated:.3g}", case, "; ".join(f"{x:.3g}" for x in scores)])
                print(*rows[-1], file=sys.stderr, flush=True)
    print(common.table(["task", "demonstrations", "signal", "by seed"], rows))
    return int(is_behind)


if __name__ == "__main__":
    sys.exit(main())
