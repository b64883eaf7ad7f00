"""Finds what a Unity model needs to know of its game, where a checkpoint has not recorded it."""

import math

import numpy as np

from ppo_jax import spaces
from ppo_jax.envs import simulators, unity_package
from ppo_jax.errors import UsageError
from ppo_jax.run.index import Checkpoint
from ppo_jax.utils.console import info, warn


def unity_facts(checkpoint: Checkpoint, behavior: str, package: str | None) -> dict[str, object]:
    """Returns the entries of the env's metadata to replace, given the user's `--unity-package`."""
    facts: dict[str, object] = {"unity_package": package} if package else {}
    if "unity_package" in checkpoint.record.env:
        return facts
    has_raw_images = simulators.unity_kwargs(checkpoint.config().env).get("raw_images")  # as those of 0.1.0
    leaves = spaces.leaves(checkpoint.specs()[behavior].observation_space, "obs") if has_raw_images else {}
    scrambled = []
    for name, leaf in leaves.items():
        shape = leaf.shape or ()
        if len(shape) == 3 and leaf.dtype == np.float32 and 1 < shape[0] < math.prod(shape):
            scrambled.append(name)
        elif len(shape) == 3 and leaf.dtype == np.uint8 and shape[0] != 3:
            warn(
                f"If {name} is a grid sensor with one tag, 0.1.0 read it too dim, and this model will not "
                "play. Resume the run in the game, with a higher total_steps, for one that does."
            )
    order = unity_package.pixel_order(package or "")
    if scrambled and not order:
        raise UsageError(
            f"0.1.0 read {scrambled[0]} in the order in which the game sent it, and did not record the "
            "game's version of com.unity.ml-agents. Give that with --unity-package. For 4.0.0, give 3.0.0 "
            f"if it is the release, or 4.0.1 for {unity_package.PLANAR_CHECKOUT}."
        )
    if not package:
        info("This model is for com.unity.ml-agents 3 and later. For 2, add --unity-package 2.0.1.")
    elif order == "interleaved" and not unity_package.has_barracuda(package):
        facts["misread_sensors"] = {behavior: dict.fromkeys(scrambled, order)}
    return facts
