"""Trains a game in the real Godot engine, and scores each model in it beside random play.

    python -m bench.godot [CONFIG] [key.path=value ...] [--seeds 0 1 2]

The default config is envs/godot_catch.yaml. It needs Godot 4 on the PATH, or in the variable GODOT.
"""

import argparse
import contextlib
import tempfile

import ppo_jax as pj
from bench import common
from ppo_jax.cli.common import config_and_overrides
from ppo_jax.inference.batched import BatchedPlayer, open_batched_env, play_episodes
from ppo_jax.spaces import AGENT

EPISODES = 100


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
        with contextlib.closing(open_batched_env(config.env, 1000 + seed)) as env:
            players = [BatchedPlayer(env, policies, seed) for policies in ({}, {AGENT: policy})]
            means = [play_episodes(x, AGENT, EPISODES).stats[AGENT].returns.mean() for x in players]
        rows.append([seed, *(f"{mean:.2f}" for mean in means)])
    print(common.table(["seed", "random", "the final model"], rows))


if __name__ == "__main__":
    main()
