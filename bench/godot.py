"""Trains a game in the real Godot engine, and scores each model in it beside random play.

    python -m bench.godot [CONFIG] [key.path=value ...] [--seeds 0 1 2]

The default config is envs/godot_catch.yaml. It needs Godot 4 on the PATH, or in the variable GODOT.
"""

import argparse
import contextlib
import tempfile

import numpy as np

import ppo_jax as pj
from bench import common
from ppo_jax.cli.common import config_and_overrides
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.inference.actors import Actor, OnnxActor, Players
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.spaces import AGENT

WARM_UP, EXCHANGES = 10, 1000


def reward_rate(runner: EpisodeRunner, sample: bool) -> float:
    """Returns the reward in 100 decisions. In some games a good agent's episode hardly ever ends."""
    rewards = []
    for _ in range(WARM_UP + EXCHANGES):
        runner.step(sample)
        rewards.append(runner.env.buffers[AGENT].reward.mean())  # every agent decides at every exchange
    return 100 * float(np.mean(rewards[WARM_UP:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="CONFIG, key.path=value")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    source, overrides = config_and_overrides(args.words)
    rows = []
    for seed in args.seeds:
        config = pj.load_config(
            source or (None if overrides else "envs/godot_catch.yaml"), [*overrides, f"seed={seed}"]
        )
        with tempfile.TemporaryDirectory() as folder:
            pj.Trainer(None, config, folder).run()
            policy = pj.load_policy(folder)
        with contextlib.closing(open_env(config.env, ForPlaying(1000 + seed))) as env:
            model: dict[str, Actor] = {AGENT: OnnxActor(policy)}
            ways = [({}, False), (model, True), (model, False)]
            rates = [
                reward_rate(EpisodeRunner(env, Players(actors), 2**31, seed), sample)
                for actors, sample in ways
            ]
        rows.append([seed, *(f"{rate:.1f}" for rate in rates)])
    print("The reward in 100 decisions:")
    print(common.table(["seed", "random", "the model, sampled", "most likely"], rows))


if __name__ == "__main__":
    main()
