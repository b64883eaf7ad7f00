"""This module plays a model in an env, to find why it acts differently there than in training."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping

import numpy as np

from ppo_jax.config.schema import EnvConfig
from ppo_jax.diagnose.causes import Finding
from ppo_jax.diagnose.observations import observation_causes, observed_inputs
from ppo_jax.diagnose.readers import MIN_OBSERVATIONS
from ppo_jax.envs import registry
from ppo_jax.envs.base import Env
from ppo_jax.envs.params import resolve_params
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.actors import OnnxActor, Players
from ppo_jax.inference.env_config import with_floats
from ppo_jax.inference.envs import open_episode_env
from ppo_jax.inference.episodes import iter_steps, run_episodes
from ppo_jax.inference.scores import confidence_half_width
from ppo_jax.spaces import AGENT
from ppo_jax.utils.console import warn

_RECORDED_STEPS = 3000
_RECORDED_NUMBERS = 2**24  # so that fewer steps of images are kept


def env_causes(
    policy: OnnxPolicy, settings: EnvConfig, episodes: int, seed: int
) -> tuple[list[Finding], dict[str, float]]:
    """Returns the causes that the env shows, and the mean returns of most likely and of sampled actions."""
    players = Players({AGENT: OnnxActor(policy)})
    recording = _record_observations(policy, players, settings, seed)
    findings = list(_stated_differences(policy, settings))
    if "statistics" not in policy.metadata:
        warn(
            "This model is lean or from a history, and has no statistics, so the env's observations were "
            "not compared with those of training. For that, give its run, or a model exported without "
            "--lean."
        )
    elif not findings:
        findings = [
            finding for finding in observation_causes(policy, recording) if finding.cause != "needs_sampling"
        ]

    with contextlib.closing(open_episode_env(settings, max_envs=episodes)) as env:
        likeliest = run_episodes(env, players, episodes, seed)[AGENT].returns
        sampled = run_episodes(env, players, episodes, seed, sample=True)[AGENT].returns
    returns = {"most_likely": float(likeliest.mean()), "sampled": float(sampled.mean())}
    return findings or sampling_causes(returns, confidence_half_width(sampled - likeliest)), returns


def sampling_causes(returns: Mapping[str, float], noise: float | None) -> list[Finding]:
    """Returns a finding if sampled actions earn clearly more. `noise` is half the gap's 95% interval."""
    sampled, likeliest = returns["sampled"], returns["most_likely"]
    if noise is None or sampled - likeliest <= max(1.5 * noise, 0.2 * max(abs(sampled), abs(likeliest))):
        return []
    text = (
        f"The policy only works when sampled: it earns {sampled:.4g} so, and {likeliest:.4g} with its most "
        "likely actions. Use the output sampled_action, or train on with ppo.entropy_schedule=linear."
    )
    return [Finding("needs_sampling", text)]


def _record_observations(
    policy: OnnxPolicy, players: Players, settings: EnvConfig, seed: int
) -> dict[str, np.ndarray]:
    """Returns the model's inputs over consecutive episodes, `[steps, ...]`."""
    shapes = observed_inputs(policy)
    numbers_per_step = sum(int(np.prod(shape)) for shape in shapes.values())
    count = max(min(_RECORDED_STEPS, _RECORDED_NUMBERS // numbers_per_step), MIN_OBSERVATIONS)
    with contextlib.closing(open_episode_env(settings)) as env:
        if env.splitter.agent_spec:
            raise UsageError(
                "This env has several agents. Record one agent's observations, and give --observations."
            )
        policy.check_fit(env.splitter.specs[AGENT])
        steps = itertools.islice(iter_steps(env, players, count, seed), count)  # no episode is shorter than 1
        observations = [step.observations[AGENT].obs for step in steps]
    return {name: np.concatenate([obs[name] for obs in observations], dtype=float) for name in shapes}


def _stated_differences(policy: OnnxPolicy, settings: EnvConfig) -> Iterator[Finding]:
    """Yields where the env's arguments, time step and params differ from those in the model's metadata."""

    def stored(key: str) -> dict[str, object]:
        return with_floats(json.loads(policy.metadata.get(key, "{}")))

    if registry.env_name(str(settings.id)) == policy.metadata.get("env_id"):
        for name, value in settings.kwargs.items():
            trained = stored("env_kwargs").get(name, "its default")
            if trained != with_floats(value):
                yield Finding(
                    "env_parameters", f"The env's argument {name} is {value}, and was {trained} in training."
                )
    if not isinstance(env := registry.make_env(settings), Env):
        env.close()
        return
    params = resolve_params(env, settings.params)
    if env.dt and (dt := float(policy.metadata.get("dt", env.dt))) and abs(env.dt / dt - 1) > 0.01:
        yield Finding("time_step", f"The env's time step is {env.dt:g} s, and was {dt:g} s in training.")
    for name, trained in stored("env_params").items():
        expected, actual = np.array(trained, float), np.asarray(params.get(name, trained), float)
        if expected.shape != actual.shape or not np.allclose(expected, actual, atol=0):
            shown = np.array2string(actual, precision=6)
            text = f"The env's parameter {name} is {shown}, and was {trained} in training."
            yield Finding("time_step" if name in ("dt", "tau") else "env_parameters", text)
