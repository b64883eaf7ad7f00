"""This module plays a model in a batched env, and in a game compares real time with training's time scale."""

import contextlib
from collections.abc import Mapping

import numpy as np

from ppo_jax.config.schema import EnvConfig
from ppo_jax.diagnose.causes import Finding
from ppo_jax.diagnose.env import sampling_causes
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference import batched
from ppo_jax.inference.scores import confidence_half_width

_LEAST_GAP = 0.1  # between two mean returns, as a share of the larger


def batched_causes(
    policies: Mapping[str, OnnxPolicy], focus: str, settings: EnvConfig, episodes: int, seed: int
) -> tuple[list[Finding], dict[str, float]]:
    """Returns what `env.env_causes` does, from returns alone. For a game they include `real_time`."""
    with contextlib.closing(batched.open_batched_env(settings, seed)) as env:
        player, time_scale = batched.BatchedPlayer(env, policies, seed), env.time_scale
        likeliest = batched.play_episodes(player, focus, episodes).stats[focus].returns
        sampled = batched.play_episodes(player, focus, episodes, sample=True).stats[focus].returns
    returns = {"most_likely": float(likeliest.mean()), "sampled": float(sampled.mean())}
    findings = []
    if time_scale not in (None, 1):
        with contextlib.closing(batched.open_batched_env(batched.at_time_scale(settings, 1), seed)) as env:
            player = batched.BatchedPlayer(env, policies, seed)
            real_time = batched.play_episodes(player, focus, episodes).stats[focus].returns
        returns["real_time"] = float(real_time.mean())
        gap, noise = abs(real_time.mean() - likeliest.mean()), _noise(real_time, likeliest)
        if noise is not None and gap > max(
            1.5 * noise, _LEAST_GAP * max(abs(real_time.mean()), abs(likeliest.mean()))
        ):
            text = (
                f"The game depends on its time scale: the model earns {likeliest.mean():.4g} at "
                f"{time_scale:g}, and {real_time.mean():.4g} in real time. Move the game's logic from "
                "frames to physics steps, or train with a lower env.kwargs.time_scale."
            )
            findings.append(Finding("time_scale", text))
    return findings or sampling_causes(returns, _noise(sampled, likeliest)), returns


def _noise(first: np.ndarray, second: np.ndarray) -> float | None:
    """Returns half the 95% interval of the difference of two independent means. None for single returns."""
    widths = confidence_half_width(first), confidence_half_width(second)
    return None if widths[0] is None or widths[1] is None else float(np.hypot(widths[0], widths[1]))
