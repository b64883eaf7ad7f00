"""This module plays exported models in a batched env, such as a game."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ppo_jax import spaces
from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs import episode_rules, registry
from ppo_jax.envs.batched.base import Arrays, BatchedEnv, Decisions, Exchange
from ppo_jax.envs.batched.episodes import Episodes, EpisodeTracker
from ppo_jax.envs.batched.factory import is_game, make_any
from ppo_jax.envs.batched.game import EDITOR
from ppo_jax.envs.batched.random import random_actions
from ppo_jax.errors import UsageError, suggest
from ppo_jax.export.runtime import OnnxPolicy, outputs_with_memory
from ppo_jax.utils.console import warn

_MOST_IDLE_EXCHANGES = 10_000  # in a row, in which the behavior that is scored does not decide


def at_time_scale(settings: EnvConfig, time_scale: float) -> EnvConfig:
    """Returns the settings of a game at another time scale."""
    if not has_time_scale(settings):
        raise UsageError(
            "A time scale is for a Unity game, or a Godot game outside its editor. Leave it out."
        )
    return settings.model_copy(update={"kwargs": settings.kwargs | {"time_scale": time_scale}})


def has_time_scale(settings: EnvConfig) -> bool:
    return is_game(settings.id) and settings.id != f"godot:{EDITOR}"


def open_batched_env(settings: EnvConfig, seed: int) -> BatchedEnv:
    """Makes an env that `open_episode_env` has refused as batched. The caller closes it."""
    env = make_any(registry.env_factory(settings), settings, seed)
    assert isinstance(env, BatchedEnv)
    return env


class Turn(NamedTuple):
    """A Turn is one exchange as a `BatchedPlayer` saw it. Its dicts are by behavior.

    Attributes:
        episodes, beginning: The episodes that ended, and then the slots in which one began.
        outputs: What was chosen for the exchange's decisions, with a model's other outputs.
    """

    exchange: Exchange
    episodes: dict[str, Episodes]
    beginning: dict[str, np.ndarray]
    outputs: dict[str, Arrays]


class BatchedPlayer:
    """A BatchedPlayer answers a batched env's decisions, an exchange at a time.

    Attributes:
        policies: By behavior, and for all of its teams. A behavior without one acts at random.
        trackers: The running episodes of each behavior that has decided.
    """

    def __init__(self, env: BatchedEnv, policies: Mapping[str, OnnxPolicy], seed: int) -> None:
        self.env, self.trackers = env, dict[str, EpisodeTracker]()
        self._random = np.random.default_rng(seed)
        self._actions: dict[str, Arrays] | None = None  # the answer to the last exchange
        self.replace_policies(policies)

    def replace_policies(self, policies: Mapping[str, OnnxPolicy]) -> None:
        """Has other models play on in the running episodes, with empty memory."""
        self.policies, self._memories = policies, dict[str, np.ndarray]()

    def restart(self) -> None:
        """Has the next turn drop the running episodes."""
        self._actions, self.trackers = None, {}

    def turn(self, sample: bool) -> Turn:
        exchange = self.env.reset() if self._actions is None else self.env.step(self._actions)
        turn, self._actions = Turn(exchange, {}, {}, {}), {}
        for name, endings in exchange.endings.items():
            turn.episodes[name] = self.trackers[name].end(endings)
            if name in self._memories:
                self._memories[name][endings.slots] = 0
        for name, decisions in exchange.decisions.items():
            if name not in self.trackers:
                self.trackers[name] = EpisodeTracker(self.env.max_agents, 0)
            turn.beginning[name] = self.trackers[name].decide(decisions)
            outputs = turn.outputs[name] = self._choose(name, decisions, turn.beginning[name])
            action_names = spaces.leaves(self.env.specs[name].action_space, "action")
            if sample and name in self.policies:
                outputs |= {path: outputs[f"sampled_{path}"] for path in action_names}
            self._actions[name] = {path: outputs[path] for path in action_names}
        return turn

    def _choose(self, name: str, decisions: Decisions, beginning: np.ndarray) -> Arrays:
        if not (policy := self.policies.get(name)):
            return random_actions(self.env.specs[name], decisions, self._random)
        if name not in self._memories:
            policy.check_fit(self.env.specs[name])
            self._memories[name] = np.zeros(
                (self.env.max_agents, *policy.inputs.get("memory", (0,))), np.float32
            )
        memory = self._memories[name]
        memory[beginning] = 0
        obs = spaces.unflatten(policy.observation_space, decisions.obs, "obs")
        outputs = outputs_with_memory(policy, obs, decisions.mask, memory[decisions.slots])
        memory[decisions.slots] = outputs.get("next_memory", 0)
        return outputs


class Played(NamedTuple):
    """Played holds the episodes of `play_episodes`."""

    stats: dict[str, EpisodeStats]  # by behavior
    cut: int  # how many of the focus's episodes were cut short


def play_episodes(
    player: BatchedPlayer,
    focus: str,
    episodes: int,
    sample: bool = False,
    on_turn: Callable[[Turn], None] = lambda turn: None,
) -> Played:
    """Plays until the first `episodes` episodes that `focus` begins have ended.

    Taking the first to end would favour short ones. Other behaviors get those of theirs that ended meanwhile.
    """
    env, begun, cut, idle = player.env, 0, 0, 0
    results: dict[str, list[tuple[float, int, dict[str, float]]]] = {focus: []}
    is_counted = np.zeros(env.max_agents, bool)
    player.restart()
    while len(results[focus]) < episodes:
        on_turn(turn := player.turn(sample))
        for name, ended in turn.episodes.items():
            metrics = turn.exchange.endings[name].metrics
            for row, slot, *totals in zip(*(column.tolist() for column in ended), strict=True):
                if name != focus or is_counted[slot]:
                    results.setdefault(name, []).append(
                        (totals[0], totals[1], metrics[row] if metrics else {})
                    )
            if name == focus:
                is_counted[ended.slots] = False
        if focus not in turn.beginning:
            if (idle := idle + 1) > _MOST_IDLE_EXCHANGES:
                raise UsageError(
                    f"No agent of {focus} asks for a decision in this env. {suggest(focus, env.specs)}"
                )
            continue
        counted = turn.beginning[focus][: episodes - begun]
        is_counted[counted], begun, idle, tracker = True, begun + len(counted), 0, player.trackers[focus]
        for slot in np.flatnonzero(
            is_counted & (tracker.lengths > episode_rules.step_limit(env.max_episode_steps))
        ):
            results[focus].append((tracker.returns[slot], tracker.lengths[slot] - 1, {}))
            is_counted[slot], cut = False, cut + 1
    if cut:
        warn(
            f"An episode is cut after {episode_rules.MAX_EPISODE_STEPS:,} decisions, and its return counts "
            "only those."
        )
    stats = {name: EpisodeStats.from_episodes(ended, env.declared_metrics) for name, ended in results.items()}
    return Played(stats, cut)
