"""Finds what about an env would make the model differ from what was scored, or learn badly."""

import math

from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.schema import Config
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import UsageError
from ppo_jax.policy.actions import ActionLayout

_WIDE_SPREAD = 50.0


def refuse_harmful_wrappers(env: EnvInfo) -> None:
    """Raises UsageError if a wrapper would spoil a new run's model or its scores. A stored run is warned."""
    if env.hiding_the_mask:
        raise UsageError(_hidden_mask(env))
    if "NormalizeObservation" in env.normalizers:
        raise UsageError(
            "The env is wrapped in NormalizeObservation. Its statistics are neither saved nor exported, so "
            "the model would not play the env. Remove it, and any wrapper that clips its output: "
            "ppo.normalize_obs normalizes and clips, inside the model."
        )
    if "NormalizeReward" in env.normalizers:
        raise UsageError(
            "The env is wrapped in NormalizeReward. Its scale moves as the policy learns, so no two scores "
            "could be compared, and the best model would be chosen by chance. Remove it, and any wrapper "
            "that clips its output: ppo.normalize_reward does its work, and scores stay in the env's units."
        )


def _hidden_mask(env: EnvInfo) -> str:
    return (
        f"{env.hiding_the_mask} hides the action_mask in the observations of {env.label}, so masked "
        f'actions would be taken. Leave it out, as the trainer takes a Dict, or give info["action_mask"] too.'
    )


def warnings(env: EnvInfo, config: Config, keeps_state: bool) -> list[str]:
    """Returns what the user should know of an env that can be trained in."""
    texts = list(env.warnings)
    if env.hiding_the_mask:
        texts.append(_hidden_mask(env))
    if env.normalizers:
        texts.append(
            f"The statistics of {' and '.join(env.normalizers)} are neither saved nor exported, so "
            f"scores and a resumed run depend on what they have seen. Leave such wrappers out: the trainer "
            f"normalizes."
        )
    elif keeps_state:
        texts.append(
            "The env or a wrapper keeps state from one episode to the next: reset twice with one seed, it "
            "acts differently. Neither a checkpoint nor the model holds that state, so a resumed run will "
            "differ from an unbroken one, and the model may score otherwise in a new copy of the env."
        )
    for name, spec in env.specs.items():
        if any(isinstance(leaf, Box) for leaf in spaces.leaves(spec.action_space, "action").values()):
            scale = float(ActionLayout(spec.action_space).scale.max())
            spread = scale * math.exp(min(config.for_behavior(name)[0].log_std_init, 0))
            if spread >= _WIDE_SPREAD:
                texts.append(
                    f"An action's bounds are {2 * scale:g} apart, so exploration starts with a standard "
                    f"deviation of {spread:g}. If they only stand for no bound, make them infinite. "
                    f"Otherwise network.log_std_init lowers it."
                )
    return texts


def notes(env: EnvInfo) -> list[str]:
    """Returns a note on any wrappers that must surround the env wherever the model plays it."""
    names = ", ".join(env.model_wrappers)
    return (
        [f"The model will not contain the env's wrappers. Wherever it plays, apply them too: {names}."]
        if names
        else []
    )
