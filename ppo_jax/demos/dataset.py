"""Turns the `imitation` settings into the cloning loss and its data, which it checks."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from ppo_jax import spaces
from ppo_jax.algo.imitation import CloningLoss, Demos
from ppo_jax.config.schema import Config, ImitationConfig
from ppo_jax.demos import files, godot
from ppo_jax.errors import UsageError
from ppo_jax.policy.policy import Policy
from ppo_jax.utils.console import warn
from ppo_jax.utils.rows import first_bad_row
from ppo_jax.utils.space_checks import first_outside, invalid_mask, invalid_value, out_of_bounds, past_bounds

_MAX_SEQUENCE_LENGTH = 128
_MIN_SEQUENCES = 8
_ACTION_ROUNDING = 1e-3  # of a bound, so that a file may have been saved as float16, or with three decimals


def digest(config: Config) -> str | None:
    """Returns a hash of all the files of demonstrations that a config names, or None if it names none."""
    sections = [config.imitation, *map(config.imitation_for, config.behaviors)]
    sections.append(ImitationConfig.model_validate({"demos": config.rewards.get("gail", {}).get("demos")}))
    return files.digest(sorted({source for section in sections for source in section.demos}))


def load(
    policy: Policy,
    settings: ImitationConfig,
    behavior: str | None,
    time_limit: int | None = None,
    unity_kwargs: Mapping[str, object] = {},
) -> tuple[CloningLoss, Demos]:
    """Reads one behavior's demonstrations.

    Args:
        behavior: Its name for messages, if the env has others.
        time_limit: The env's. An episode of that length was truncated, whether or not its file says so.
        unity_kwargs: Those of the run's Unity game, which say how to read the images of a `.demo` file.
    """
    warned: set[str] = set()
    try:
        arrays = files.concatenate(
            [
                _read_checked(policy, source, settings.clip_actions, warned, unity_kwargs)
                for source in settings.demos
            ]
        )
    except UsageError as error:
        if behavior is None:
            raise
        hint = "To give each behavior its own, set behaviors.NAME.imitation.demos."
        raise UsageError(f"For the behavior {behavior}: {error} {hint}") from None
    ends = np.flatnonzero(arrays["ended"]) + 1
    firsts = np.r_[0, ends[:-1]]
    length, starts = 1, np.arange(ends[-1])
    if policy.config.memory:  # whole episodes if they are short enough, since only there is the memory known
        length = int(min((ends - firsts).max(), _MAX_SEQUENCE_LENGTH))
        starts = np.concatenate(
            [np.arange(first, end, length) for first, end in zip(firsts, ends, strict=True)]
        )
    sequences = max(settings.batch_size // length, _MIN_SEQUENCES) if length > 1 else settings.batch_size
    obs, action = {name: arrays[name] for name in policy.actor_inputs}, policy.actions.from_env(arrays)
    terminated = arrays["ended"] & ~arrays["truncated"]
    if time_limit:
        terminated[ends[ends - firsts >= time_limit] - 1] = False
    mask = arrays.get("action_mask")
    data = Demos(obs, mask, action, arrays["ended"], starts.astype(np.int32), terminated)
    return CloningLoss(policy, length, sequences, settings.only), data


def _read_checked(
    policy: Policy, source: str, clips_actions: bool, warned: set[str], unity_kwargs: Mapping[str, object]
) -> spaces.Arrays:
    """Returns the arrays of one source in the shapes and dtypes of the policy's spaces.

    Args:
        clips_actions: Whether an action may be past its bounds, to which `from_env` then clips it.
        warned: The observation's leaves that were found past their bounds. Each gets one warning.
    """
    stored, spec = files.read(source, unity_kwargs), policy.spec
    stored.setdefault("truncated", np.zeros_like(stored["ended"]))
    steps, arrays = len(stored["ended"]), {name: stored.pop(name) for name in ("ended", "truncated")}
    if godot.FLAT_ACTION in stored:
        stored |= _by_leaf(stored.pop(godot.FLAT_ACTION), policy.actions.leaves, source)

    def shaped(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in stored:
            present = ", ".join(f"{key} of shape {x.shape[1:]}" for key, x in stored.items())
            raise UsageError(
                f"The env has {name} of shape {shape}, and {source} has: {present}. Save it as {name}."
            )
        array = stored[name]
        if array.shape[1:] != shape and {array.shape[1:], shape} != {(), (1,)}:
            raise UsageError(
                f"{name} has shape {array.shape[1:]} in {source}, and {shape} in the env. "
                "Record in this env, with the same wrappers."
            )
        if len(array) != steps:
            raise UsageError(
                f"{source} has {len(array):,} of {name} for {steps:,} actions. Save one for each."
            )
        return array.reshape(steps, *shape)

    def misfit(check: Callable[[np.ndarray], str | None], array: np.ndarray) -> str | None:
        bad = first_bad_row(check, array)
        return f"Step {bad[0]:,} of {source} has {bad[1]}." if bad else None

    observed = {name: policy.featurize.leaves[name] for name in policy.actor_inputs}
    for name, leaf in (observed | spaces.leaves(spec.action_space, "action")).items():
        array = shaped(name, leaf.shape or ())
        if message := misfit(functools.partial(invalid_value, leaf, name=name), array):
            raise UsageError(message)
        if name not in observed and not clips_actions:
            _refuse_past_bounds(leaf, array, name, source)
        elif name in observed.keys() - warned and (
            message := misfit(functools.partial(out_of_bounds, leaf, name=name), array)
        ):
            warned.add(name)
            warn(f"{message} Until then such values are used as they are.")
        arrays[name] = array.astype(spaces.dtype_of(leaf))
    if spec.masked:
        branches = policy.actions.branches
        stored.setdefault("action_mask", np.ones((steps, sum(branches))))
        mask = shaped("action_mask", (sum(branches),))
        if message := misfit(invalid_mask, mask):
            raise UsageError(message)
        mask = arrays["action_mask"] = mask != 0
        columns = np.asarray(policy.actions.from_env(arrays).discrete) + np.cumsum([0, *branches[:-1]])
        if not (allowed := np.take_along_axis(mask, columns, 1).all(1)).all():
            raise UsageError(
                f"At step {allowed.argmin():,} of {source}, the action is one that its mask forbids."
            )
    return arrays


def _refuse_past_bounds(leaf: spaces.Leaf, actions: np.ndarray, name: str, source: str) -> None:
    if (outside := past_bounds(leaf, actions, _ACTION_ROUNDING)).any():
        steps = outside.reshape(len(outside), -1).any(1)
        raise UsageError(
            f"Step {steps.argmax():,} of {source} has {first_outside(outside, leaf, actions, name)}. That is "
            f"so in {steps.sum():,} of {len(actions):,} steps. Convert the actions to the env's units, or, "
            "if the env clipped them to these bounds, set imitation.clip_actions=true."
        )


def _by_leaf(flat: np.ndarray, leaves: Mapping[str, spaces.Leaf], source: str) -> spaces.Arrays:
    """Cuts actions `[steps, elements]` into the leaves of their space."""
    sizes = [math.prod(leaf.shape or ()) for leaf in leaves.values()]
    if flat.shape[1:] != (sum(sizes),):
        raise UsageError(
            f"An action has shape {flat.shape[1:]} in {source}, and the env takes {sum(sizes)} numbers, for "
            f"{', '.join(leaves)}. Have get_action() return those, in that order."
        )
    return dict(zip(leaves, np.split(flat, np.cumsum(sizes[:-1], dtype=int), 1), strict=True))
