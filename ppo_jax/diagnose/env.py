"""What playing the model in an env can tell."""

import itertools
import json
from collections.abc import Iterator

import numpy as np

from ppo_jax import spaces
from ppo_jax.config.schema import EnvConfig
from ppo_jax.diagnose.causes import Finding
from ppo_jax.diagnose.observations import observation_causes, observed_inputs
from ppo_jax.diagnose.readers import MIN_OBSERVATIONS
from ppo_jax.envs import registry
from ppo_jax.envs.base import Env
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.envs.params import resolve_params
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference import episodes

_RECORDED_STEPS = 3000


def env_causes(
    policy: OnnxPolicy, settings: EnvConfig, count: int, seed: int
) -> tuple[list[Finding], dict[str, float]]:
    """Also returns the mean return of each way to act."""
    with episodes.open_env(policy, settings) as env:
        if multi_agent_spec(env):
            raise UsageError(
                "This env has several agents. Record one agent's observations, and give --observations."
            )
        played = (
            turn for own in itertools.count(seed) for turn in episodes.iter_steps(env, policy, own, False)
        )
        steps = max(min(_RECORDED_STEPS, 2**24 // _size(policy)), MIN_OBSERVATIONS)
        seen = [
            {name: np.array(x) for name, x in spaces.flatten(env.observation_space, turn.obs, "obs").items()}
            for turn in itertools.islice(played, steps)
        ]
    recording = {name: np.array([obs[name] for obs in seen], float) for name in observed_inputs(policy)}
    stated = list(_stated_differences(policy, settings))
    found = stated or [f for f in observation_causes(policy, recording) if f.cause != "needs_sampling"]

    likeliest, sampled = (episodes.play(policy, settings, count, seed, way).returns for way in (False, True))
    returns = {"most_likely": float(likeliest.mean()), "sampled": float(sampled.mean())}
    gap, noise = returns["sampled"] - returns["most_likely"], episodes.margin(sampled - likeliest)
    if not found and noise is not None and gap > max(1.5 * noise, 0.2 * max(map(abs, returns.values()))):
        text = (
            f"The policy only works when sampled: it earns {returns['sampled']:.4g} so, and "
            f"{returns['most_likely']:.4g} with its most likely actions. Use the output sampled_action, or "
            "train on with ppo.entropy_schedule=linear."
        )
        found.append(Finding("needs_sampling", text))
    return found, returns


def _size(policy: OnnxPolicy) -> int:
    return sum(int(np.prod(shape)) for shape in observed_inputs(policy).values())


def _stated_differences(policy: OnnxPolicy, settings: EnvConfig) -> Iterator[Finding]:
    """Between what the env says of itself and what the model's metadata says of training's."""

    def stored(key: str) -> dict[str, object]:
        return json.loads(policy.metadata.get(key, "{}"))

    if registry.env_name(str(settings.id)) == policy.metadata.get("env_id"):
        for name, value in settings.kwargs.items():
            if (was := stored("env_kwargs").get(name, "its default")) != value:
                yield Finding(
                    "env_parameters", f"The env's argument {name} is {value}, and was {was} in training."
                )
    if not isinstance(env := registry.make_env(settings), Env):
        env.close()
        return
    params = resolve_params(env, settings.params)
    if env.dt and (dt := float(policy.metadata.get("dt", env.dt))) and abs(env.dt / dt - 1) > 0.01:
        yield Finding("time_step", f"The env's time step is {env.dt:g} s, and was {dt:g} s in training.")
    for name, was in stored("env_params").items():
        before, now = np.array(was, float), np.asarray(params.get(name, was), float)
        if before.shape != now.shape or not np.allclose(before, now, atol=0):
            shown = np.array2string(now, precision=6)
            text = f"The env's parameter {name} is {shown}, and was {was} in training."
            yield Finding("time_step" if name in ("dt", "tau") else "env_parameters", text)
