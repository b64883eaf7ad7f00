"""This module finds what about an env would make the model differ from what was scored, or learn badly."""

import math

from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.schema import Config
from ppo_jax.envs.host import wrappers
from ppo_jax.envs.identity import Identity
from ppo_jax.errors import UsageError
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.run.changes import with_settings
from ppo_jax.training.env_base import TrainingEnv
from ppo_jax.training.envs import HostTrainingEnv, JaxTrainingEnv

_WIDE_SPREAD = 50.0


def without_normalizers(config: Config) -> tuple[Config, list[str]]:
    """Leaves out of `env.wrappers` those that the trainer's normalizers replace. Also returns notes."""
    entries = config.env.wrappers
    replaced = {
        index: setting
        for index, setting in wrappers.replaceable_normalizers(entries).items()
        if getattr(config.ppo, setting)
    }
    if not replaced:
        return config, []
    kept = [entry for index, entry in enumerate(entries) if index not in replaced]
    return with_settings(config, {"env": {"wrappers": kept}}), [
        f"Leaving {entries[index]} out of env.wrappers: ppo.{setting} does its work, and is saved with the "
        f"run."
        for index, setting in replaced.items()
    ]


def refuse_running_normalizer(env: TrainingEnv) -> None:
    """Raises UsageError if a new run's model would depend on statistics that only a wrapper holds."""
    if isinstance(env, HostTrainingEnv) and "NormalizeObservation" in env.probe.normalizers:
        raise UsageError(
            "The env is wrapped in NormalizeObservation. Its statistics are neither saved nor exported, so "
            "the model would not play the env. Remove it, and any wrapper that clips its output: "
            "ppo.normalize_obs normalizes and clips, inside the model."
        )


def warnings(env: TrainingEnv, config: Config, identity: Identity | None) -> list[str]:
    """Returns what the user should know of an env that can be trained in."""
    texts = []
    if isinstance(env, HostTrainingEnv) and env.probe.normalizers:
        texts.append(
            f"The statistics of {' and '.join(env.probe.normalizers)} are neither saved nor exported, so "
            f"scores and a resumed run depend on what they have seen. Leave such wrappers out: the trainer "
            f"normalizes."
        )
    elif identity and identity["keeps_state"]:
        texts.append(
            "The env or a wrapper keeps state from one episode to the next: reset twice with one seed, it "
            "acts differently. Neither a checkpoint nor the model holds that state, so a resumed run will "
            "differ from an unbroken one, and the model may score otherwise in a new copy of the env."
        )
    if isinstance(env, JaxTrainingEnv):
        texts += [
            f"The env gives {name} in wider integers than the uint8 of its space, so a value outside 0..255 "
            "would wrap around. Clip it, and convert it with .astype(jnp.uint8)."
            for name in sorted(env.vector.narrowed)
        ]
    for name, spec in env.splitter.specs.items():
        if any(isinstance(leaf, Box) for leaf in spaces.leaves(spec.action_space, "action").values()):
            scale = float(ActionLayout(spec.action_space).scale.max())
            if (
                spread := scale * math.exp(min(config.for_behavior(name)[0].log_std_init, 0))
            ) >= _WIDE_SPREAD:
                texts.append(
                    f"An action's bounds are {2 * scale:g} apart, so exploration starts with a standard "
                    f"deviation of {spread:g}. If they only stand for no bound, make them infinite. "
                    f"Otherwise network.log_std_init lowers it."
                )
    return texts


def model_wrappers_note(env: TrainingEnv) -> str | None:
    """Returns a note on the wrappers that must surround the env wherever the model plays it."""
    if not (isinstance(env, HostTrainingEnv) and env.probe.model_wrappers):
        return None
    names = ", ".join(env.probe.model_wrappers)
    return f"The model will not contain the env's wrappers. Wherever it plays, apply them too: {names}."
