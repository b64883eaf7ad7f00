"""Chooses who plays beside and against a model, from its run and the flag `--against`."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError, suggest
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.actors import OnnxActor, Players, RandomActor
from ppo_jax.inference.episodes import run_episodes
from ppo_jax.inference.load import load_policy, run_at
from ppo_jax.run.directory import PathLike, RunDirectory


class Match(NamedTuple):
    """An env that was just opened, its players, and the seed of its episodes."""

    env: HostEnv
    players: Players
    seed: int

    def returns(self, episodes: int, sample: bool | None = False) -> np.ndarray:
        """Plays the first episodes, and returns the focus's return in each. See `Actor` for `sample`."""
        played = run_episodes(self.env, self.players, episodes, self.seed, sample)[self.players.focus]
        return np.array([episode.episode_return for episode in played])


def model_players(
    env: EnvInfo, source: PathLike, policy: OnnxPolicy, seed: int, against: str | None = None
) -> Players:
    """Returns players in which `policy` has its own behavior. Every model is checked against the env.

    The other behaviors come from the same checkpoint, or act at random if `source` is a bare model.

    Args:
        source: The run or the file that `policy` came from.
        seed: For an opponent that plays at random.
        against: Who plays the other behaviors instead: `random`, a run, a model, or `latest`, `best` or a
            step of `source`. Where the run used self-play, or the env has one behavior, it plays the other
            side of the policy's own behavior.
    """
    run, specs, focus = run_at(source), env.specs, _focus(env, policy)
    trained = _trained_behaviors(run, env, policy.step) if run else []
    others = [name for name in dict.fromkeys([*specs, *trained]) if name != focus]
    if against and not (others or env.has_teams):
        raise UsageError(
            "--against is for an env with several behaviors or two sides, and this one has neither. "
            "Leave it out."
        )

    def checked(model: OnnxPolicy, behavior: str) -> OnnxActor:
        if behavior in specs:  # a game may not have shown it yet
            model.check_fit(specs[behavior])
        return OnnxActor(model)

    self_play = run.config().self_play if run else None
    is_self_play = self_play and (self_play.behavior == focus if others else True)
    is_two_sided = env.has_teams and (is_self_play or (against and not others))
    models = {focus: policy}
    for name in others:
        if against and not is_two_sided:
            if against != "random":
                models[name] = _rival(run, against, name)
        elif name in trained:
            models[name] = load_policy(source, policy.step, name)
    players = Players({name: checked(model, name) for name, model in models.items()}, focus)
    if not is_two_sided:
        return players
    if not env.has_two_sides(focus):
        raise UsageError(f"--against needs other behaviors or two equal sides, and {focus} has neither.")
    if against and against != "random":
        return players._replace(opponent=checked(_rival(run, against, focus), focus))
    return players._replace(opponent=RandomActor(specs[focus], seed + list(specs).index(focus)))


def _focus(env: EnvInfo, policy: OnnxPolicy) -> str:
    """Returns the behavior that a model plays. Its name does not matter in an env with a single agent."""
    if len(env.behaviors) == 1 and not env.has_teams:
        return next(iter(env.behaviors))
    if (name := policy.metadata["behavior"]) not in env.behaviors:
        hint = suggest(name, env.behaviors)
        raise UsageError(f"The model drives {name}, which this env does not have. {hint}")
    return name


def _trained_behaviors(run: RunDirectory, env: EnvInfo, step: int) -> list[str]:
    """Returns those that the run's models play. A game's may appear late, in play or in training."""
    if env.lockstep:
        return list(env.behaviors)
    return [x for x in run.record.behaviors if run.model(x, step).exists() or step in run.history(x)]


def _rival(run: RunDirectory | None, against: str, behavior: str) -> OnnxPolicy:
    """Loads the model that `--against` names."""
    if run and (against in ("latest", "best") or against.isdigit()):
        return load_policy(run.path, against, behavior)
    if os.path.exists(path := Path(against).expanduser()):
        return load_policy(path, None, behavior if os.path.isdir(path) else None)
    choices = "random, latest, best, a step, " if run else "random, "
    raise UsageError(f"--against is {against}, which does not exist. Give {choices}a run or an .onnx file.")
