"""This module starts a batched env for a run, and finds out which behaviors it has."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jax
import numpy as np

from ppo_jax.config.defaults import EnvTraits
from ppo_jax.config.schema import Config
from ppo_jax.envs.batched.base import BatchedEnv
from ppo_jax.envs.batched.random import random_answer
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.multi_agent import BehaviorGroup, MultiAgentSpec
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.env_base import TrainingEnv, check_eval_metric
from ppo_jax.utils.console import warn

# A game is played at random for a moment before training, to see its behaviors and count its agents.
_FIRST_EXCHANGES = 16
_MOST_EXCHANGES = 2000  # while a behavior that the settings name has not appeared


class BehaviorAppeared(TrainingError):
    """BehaviorAppeared reports a behavior that the compiled program lacks. Training then starts again."""

    def __init__(self, behavior: str) -> None:
        super().__init__(f"The behavior {behavior} has appeared")


@dataclass(frozen=True)
class BatchedTrainingEnv(TrainingEnv):
    """A BatchedTrainingEnv is a running simulator. It counts each env as one agent of each behavior.

    Attributes:
        concurrent_agents: By behavior, the most agents that were seen in all envs at once.
    """

    env: BatchedEnv
    concurrent_agents: Mapping[str, int]

    @property
    def has_teams(self) -> bool:
        return self.env.has_teams

    def traits(self, config: Config) -> EnvTraits:
        agents = max(self.concurrent_agents.values()) // self.env.num_envs if self.env.is_game else None
        settings = {"eval": {"episodes": 100}} | self.env.defaults(config)
        return dataclasses.replace(
            super().traits(config), settings=settings, num_envs=self.env.num_envs, agents_per_game=agents
        )

    def close(self) -> None:
        self.env.close()


def open_batched_env(
    env: BatchedEnv, config: Config, stored: Mapping[str, BehaviorSpec]
) -> BatchedTrainingEnv:
    """Checks a batched env against the settings. If that fails, it closes the env.

    Args:
        stored: The behaviors of the checkpoint that the run continues, which need not appear at once.
    """
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(env.close)
        _check_settings(env, config)
        env.set_lesson(int(bool(config.curriculum)))
        agents = _count_agents(env, wanted=_named_behaviors(config) - stored.keys())
        specs = {**stored, **dict(sorted(env.specs.items()))}
        groups = MultiAgentSpec({name: BehaviorGroup(spec, 1) for name, spec in specs.items()})
        splitter = BehaviorSplitter(next(iter(specs.values())), (), groups, on_host=True)
        check_eval_metric(config, splitter)
        on_failure.pop_all()
    return BatchedTrainingEnv(
        splitter=splitter,
        max_episode_steps=env.max_episode_steps,
        state_bytes=0,
        step_operations=0,
        params={},
        metadata={
            "env_batched": True,
            "env_params": config.env.params or None,
            "env_wrappers": config.env.wrappers,
            "dt": env.dt,
            "time_scale": env.time_scale,
        },
        env=env,
        concurrent_agents={name: agents.get(name, max(agents.values())) for name in specs},
    )


def _check_settings(env: BatchedEnv, config: Config) -> None:
    if jax.process_count() > 1:
        raise UsageError("A batched env trains on one host. Start a single process.")
    if config.env.num_envs not in (None, env.num_envs):
        raise UsageError(
            f"env.num_envs is {config.env.num_envs:,}, and the env has {env.num_envs:,}. Leave env.num_envs "
            "out, or make the env in a function that takes num_envs, with no default."
        )
    if config.eval.params:
        raise UsageError(
            "This env is scored by its training episodes, so eval.params cannot apply. Leave it out."
        )
    if config.self_play and not env.has_teams:
        raise UsageError(
            "self_play needs two sides, and this env's agents have no teams. Leave self_play out."
        )


def _named_behaviors(config: Config) -> set[str]:
    names = [config.eval.behavior, config.self_play.behavior if config.self_play else None]
    names += [lesson.until.behavior for lesson in config.curriculum if lesson.until]
    return {*config.behaviors, *filter(None, names)}


def _count_agents(env: BatchedEnv, wanted: Collection[str]) -> dict[str, int]:
    """Returns how many agents of each behavior play at once, as far as a moment of random play shows."""
    exchange = env.reset()
    if not env.is_game:
        return dict.fromkeys(env.specs, env.num_envs)
    agents, random = dict[str, int](), np.random.default_rng(0)
    for count in range(_MOST_EXCHANGES):
        for name, decisions in exchange.decisions.items():
            agents[name] = max(agents.get(name, 1), int(decisions.slots.max()) + 1)
        if agents and count >= _FIRST_EXCHANGES and all(name in agents for name in wanted):
            return agents
        exchange = env.step(random_answer(env, exchange, random))
    if not agents:
        raise TrainingError("No agent of the game has asked for a decision. Give each a Decision Requester.")
    absent = sorted(set(wanted) - agents.keys())
    warn(f"{absent[0]} has not appeared in {_MOST_EXCHANGES:,} exchanges. The game has {', '.join(agents)}.")
    return agents
