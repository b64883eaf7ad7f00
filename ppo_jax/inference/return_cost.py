"""Measures how much return a model loses by its rounded weights."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.inference.env_config import env_settings
from ppo_jax.inference.load import load_policy
from ppo_jax.inference.players import Match, model_players
from ppo_jax.inference.scores import default_seed
from ppo_jax.run.directory import RunDirectory
from ppo_jax.utils.intervals import confidence_half_width


class ReturnCost(NamedTuple):
    """Two models' returns in the same episodes, each `[episodes]`."""

    rounded: np.ndarray
    float32: np.ndarray
    sampled: bool  # whether the actions were drawn, and not the most likely ones

    def as_text(self) -> str:
        differences = self.rounded - self.float32
        change, half_width = differences.mean(), confidence_half_width(differences)
        if not differences.any():
            verdict = "no episode's return changed"
        elif half_width is None:
            verdict = f"a change of {change:+.3g}"
        else:
            interval = f"{change - half_width:+.3g} to {change + half_width:+.3g}"
            verdict = f"a change of {change:+.3g} (95% interval {interval})"
        return (
            f"Mean return over {len(differences):,} episodes on the same seeds"
            f"{', with sampled actions' * self.sampled}: {self.rounded.mean():.5g}, "
            f"against {self.float32.mean():.5g} in float32: {verdict}."
        )


def measure_return_cost(run: RunDirectory, model: Path, episodes: int, env_flag: str | None) -> ReturnCost:
    """Plays a model file, and the run's own model of its step, in the file's way of acting.

    Other behaviors are played by the run's own models both times.

    Args:
        env_flag: The value of `--env`, if the env is not the run's.
    """
    policy, in_training = load_policy(model), run.config().eval
    settings = env_settings(run.path, policy, env_flag)
    # A model that does not record its way of acting was evaluated in that of the settings.
    returns, sample = [], policy.sample if "sample" in policy.metadata else in_training.sample is True
    purpose = ForPlaying(default_seed(episodes, in_training), episodes, behavior=policy.metadata["behavior"])
    for source in ((model,), (run.path, policy.step, policy.metadata["behavior"])):
        with contextlib.closing(open_env(settings, purpose)) as env:  # a game takes its seed only as it opens
            seed = default_seed(episodes, in_training, env.info.seeds_overlap)
            onnxruntime.set_seed(seed)  # a model is seeded as it loads
            players = model_players(env.info, run.path, load_policy(*source), seed)
            returns.append(Match(env, players, seed).returns(episodes, sample))
    return ReturnCost(returns[0], returns[1], sample)
