"""Opens envs as training and the commands do."""

import contextlib

import numpy as np

import ppo_jax as pj
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.opener import ForPlaying, ForTraining, open_env
from ppo_jax.envs.source import EnvSource
from ppo_jax.inference.actors import Players
from ppo_jax.inference.episodes import run_episodes


def for_training(size=2, env=None, host=0, num_hosts=1, **settings):
    """Returns a host env that is ready for its reset. `env` is what a `Trainer` would be passed."""
    config = pj.Config(env=settings)
    opened = open_env(config.env, ForTraining(config, EnvSource.of(env)))
    opened.launch(size, host, num_hosts)
    return contextlib.closing(opened)


def for_playing(size=1, **settings):
    return contextlib.closing(open_env(EnvConfig(**settings), ForPlaying(num_envs=size)))


def step(env, action, behavior="agent"):
    """Steps with these actions for a behavior whose action is one leaf, and returns its buffers."""
    env.buffers[behavior].actions["action"][:] = action
    env.step()
    return env.buffers[behavior]


def random_play(env, episodes, behavior="agent"):
    played = run_episodes(env, Players({}, behavior), episodes, 0)[behavior]
    assert [episode.number for episode in played] == list(np.arange(episodes))
    return EpisodeStats.of(played, env.info.metrics)
