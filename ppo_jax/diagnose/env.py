"""Plays a model in an env, to find why it acts differently there than in training."""

import json
from collections.abc import Iterator

import numpy as np

from ppo_jax.config.schema import EnvConfig
from ppo_jax.diagnose.causes import Finding
from ppo_jax.diagnose.observations import observation_causes, observed_inputs
from ppo_jax.diagnose.readers import MIN_OBSERVATIONS
from ppo_jax.diagnose.training import training_statistics
from ppo_jax.envs import registry, simulators
from ppo_jax.envs.host.episodes import NO_LIMIT
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.sharing import WITHHELD
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.export.variant import Variant
from ppo_jax.inference.env_config import with_floats
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.inference.evaluation import Evaluation
from ppo_jax.inference.players import Match
from ppo_jax.spaces import Arrays
from ppo_jax.utils.console import warn
from ppo_jax.utils.intervals import confidence_half_width

_RECORDED_STEPS = 3000
_RECORDED_NUMBERS = 2**24  # so that fewer steps of images are kept
_RECORDED_AGENTS = 8  # at once; more would leave each too short a run of steps


def env_causes(
    source: str, policy: OnnxPolicy, settings: EnvConfig, episodes: int, seed: int
) -> tuple[list[Finding], dict[str, float]]:
    """Returns the causes that the env shows, and the mean returns of most likely and of sampled actions.

    For a game that is played faster than real time, they include `real_time`.
    """
    evaluation = Evaluation(source, policy, settings, episodes, seed)
    with evaluation.open() as match:
        findings = list(_stated_differences(policy, settings, match.env.info))
        if "statistics" not in policy.metadata:
            warn(
                "This model is lean or from a history, and has no statistics, so the env's observations were "
                "not compared with those of training. For that, give its run, or a model exported without "
                "--lean."
            )
        elif match.env.info.behaviors[match.players.focus].takes_turns:
            warn(
                "The positions of a turn-based game depend on the opponent, so the env's observations were "
                "not compared with those of training."
            )
        elif not findings:
            statistics = training_statistics(source, policy)
            causes = observation_causes(policy, _record_observations(policy, match), statistics)
            findings = [finding for finding in causes if finding.cause != "needs_sampling"]
    with evaluation.open(episodes) as match:
        likeliest = sampled = match.returns(episodes)
        returns = {"most_likely": float(likeliest.mean())}
        if not Variant.from_metadata(policy.metadata).deterministic:
            sampled = match.returns(episodes, sample=True)
            returns["sampled"] = float(sampled.mean())
    if (time_scale := match.env.info.time_scale) not in (None, 1):
        evaluation.settings = simulators.at_time_scale(settings, 1)
        with evaluation.open() as match:
            real_time = match.returns(episodes)
        returns["real_time"] = float(real_time.mean())
        if _differ(real_time, likeliest, 0.1):
            text = (
                f"The game depends on its time scale: the model earns {likeliest.mean():.4g} at "
                f"{time_scale:g}, and {real_time.mean():.4g} in real time. Move the game's logic from "
                "frames to physics steps, or train with a lower env.kwargs.time_scale."
            )
            findings.append(Finding("time_scale", text))
    if not findings and sampled.mean() > likeliest.mean() and _differ(sampled, likeliest, 0.2):
        text = (
            f"The policy only works when sampled: it earns {sampled.mean():.4g} so, and "
            f"{likeliest.mean():.4g} with its most likely actions. Use the output sampled_action, or train "
            "on with ppo.entropy_schedule=linear."
        )
        findings.append(Finding("needs_sampling", text))
    return findings, returns


def _differ(first: np.ndarray, second: np.ndarray, least_share: float) -> bool:
    """Returns whether two sets of returns differ beyond their noise, and by that share of the larger mean."""
    noise, larger = confidence_half_width(first - second), max(abs(first.mean()), abs(second.mean()))
    return noise is not None and abs(first.mean() - second.mean()) > max(1.5 * noise, least_share * larger)


def _record_observations(policy: OnnxPolicy, match: Match) -> Arrays:
    """Returns the model's inputs over consecutive episodes, `[steps, ...]`, one agent after another."""
    shapes = observed_inputs(policy)
    numbers_per_step = sum(int(np.prod(shape)) for shape in shapes.values())
    count = max(min(_RECORDED_STEPS, _RECORDED_NUMBERS // numbers_per_step), MIN_OBSERVATIONS)
    runner = EpisodeRunner(match.env, match.players, NO_LIMIT, match.seed)
    by_slot: dict[int, list[Arrays]] = {}
    while sum(map(len, by_slot.values())) < count:
        runner.step()
        if not (turn := runner.turn):
            continue
        for row in np.flatnonzero(turn.counts).tolist():
            if (slot := turn.slots[row]) in by_slot or len(by_slot) < _RECORDED_AGENTS:
                by_slot.setdefault(slot, []).append({name: turn.obs[name][row] for name in shapes})
    return {
        name: np.array([obs[name] for steps in by_slot.values() for obs in steps], float) for name in shapes
    }


def _stated_differences(policy: OnnxPolicy, settings: EnvConfig, env: EnvInfo) -> Iterator[Finding]:
    """Yields where the env's arguments, time step and params differ from those in the model's metadata."""

    def stored(key: str) -> dict[str, object]:
        return with_floats(json.loads(policy.metadata.get(key, "{}")))

    # A game's arguments say how to launch it.
    if env.lockstep and registry.env_name(str(settings.id)) == policy.metadata.get("env_id"):
        for name, value in settings.kwargs.items():
            trained = stored("env_kwargs").get(name, "its default")
            if trained not in (WITHHELD, with_floats(value)):
                yield Finding(
                    "env_parameters", f"The env's argument {name} is {value}, and was {trained} in training."
                )
    own_dt, params = env.metadata.get("dt"), with_floats(env.metadata.get("env_params") or {})
    if own_dt and (dt := float(policy.metadata.get("dt", own_dt))) and abs(own_dt / dt - 1) > 0.01:
        yield Finding("time_step", f"The env's time step is {own_dt:g} s, and was {dt:g} s in training.")
    for name, trained in stored("env_params").items():
        if trained not in (WITHHELD, actual := params.get(name, trained)):
            shown = str(actual).removesuffix(".0")
            text = f"The env's parameter {name} is {shown}, and was {trained} in training."
            yield Finding("time_step" if name in ("dt", "tau") else "env_parameters", text)
