"""Looks through the wrappers of an env or a vector env for what training or the model would get wrong."""

import functools
import inspect
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.checks import NEW_INTERFACE
from ppo_jax.errors import UsageError
from ppo_jax.spaces import BehaviorSpec

# Gymnasium's wrappers that keep running statistics, and the setting of `ppo` that does the same.
_NORMALIZERS = {"NormalizeObservation": "normalize_obs", "NormalizeReward": "normalize_reward"}
_STATISTICS = {"NormalizeObservation": "obs_rms", "NormalizeReward": "return_rms"}  # their attributes
# These do the same to raw values as to normalized ones.
_SCALE_FREE = {
    *_NORMALIZERS,
    *("FlattenObservation", "FrameStackObservation", "TimeAwareObservation", "TimeLimit"),
    *("ClipAction", "RescaleAction", "RecordEpisodeStatistics"),
}
_LIMIT_ATTRIBUTES = ("max_episode_steps", "_max_episode_steps", "max_steps")
_QUESTION = "ppo_jax_question"  # the attribute through which a worker's env is asked

_Answer = TypeVar("_Answer")


def layers(env: Any) -> list[Any]:
    """Returns the wrappers of an env or a vector env, outermost first, and then the env inside them."""
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return [env, *layers(env.env)]
    is_vec_env_wrapper = "venv" in getattr(env, "__dict__", ())  # of Stable-Baselines3
    return [env, *layers(env.venv)] if is_vec_env_wrapper else [env]


def time_limit(env: gymnasium.Env) -> int | None:
    """Returns the shortest limit among an env's `TimeLimit` wrappers, or None if it has none."""
    limits = [layer for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    return min((int(wrapper._max_episode_steps) for wrapper in limits), default=None)


def limit_attribute(env: Any) -> float | None:
    """Returns the time limit in an attribute of an env or a vector env, unless it has a `TimeLimit`."""
    # A `VecEnvWrapper` passes names on to the layers inside, and objects if several of them have one.
    own = [layer for layer in layers(env) if "venv" not in getattr(layer, "__dict__", ())]
    values = (getattr(layer, name, None) for name in _LIMIT_ATTRIBUTES for layer in own)
    limits = (float(x) for x in values if isinstance(x, int | float | np.integer))
    return None if time_limit(env) else next(limits, None)


def refuse_old_interface(env: gymnasium.Env, label: str) -> None:
    """Raises UsageError if any layer's `reset` does not take what it will be given."""
    for depth, layer in enumerate(layers(env)):
        try:
            inspect.signature(layer.reset).bind(seed=0, **{"options": None} if depth else {})
        except TypeError:
            raise UsageError(
                f"{label} has old Gym's interface: {type(layer).__name__}.reset does not take seed and "
                f"options. {NEW_INTERFACE}."
            ) from None


def hiding_the_mask(env: Any, spec: BehaviorSpec) -> str | None:
    """Returns the name of a wrapper that takes the action mask out of the observations, if that loses it.

    In a vector env it also looks at the first env inside.
    """
    if spec.masked or not spaces.branches(spec.action_space):
        return None
    return _around_the_mask(env) or ask_first_env(env, _around_the_mask)


def _around_the_mask(env: Any) -> str | None:
    for wrapper, inner in itertools.pairwise(layers(env)):
        if masks.is_in_observations(getattr(inner, "observation_space", None)):
            return type(wrapper).__name__
    return None


def ask_first_env(env: Any, question: Callable[[Any], _Answer]) -> _Answer | None:
    """Calls `question` with the first env inside a vector env, in that env's process. None if it has none."""
    batch = layers(env)[-1]
    held, in_worker = getattr(batch, "__dict__", {}), functools.partial(_ask_the_workers_env, question)
    if isinstance(batch, gymnasium.Env):
        return None
    if isinstance(held.get("envs"), list) and batch.envs:
        return question(batch.envs[0])
    if isinstance(batch, gymnasium.vector.AsyncVectorEnv):
        batch.set_attr(_QUESTION, in_worker)
        return batch.call(_QUESTION)[0]
    if "remotes" in held:  # a `SubprocVecEnv`
        batch.set_attr(_QUESTION, in_worker)
        return batch.env_method(_QUESTION)[0]
    return None


def _ask_the_workers_env(question: Callable[[Any], _Answer]) -> _Answer | None:
    """Both libraries' workers call this with no arguments, and hold their env in a variable `env`."""
    held = (frame.f_locals.get("env") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((question(env) for env in held if isinstance(env, gymnasium.Env)), None)


def running_normalizers(attribute: Callable[[str], Any]) -> list[str]:
    """Returns the names of the wrappers that normalize by statistics which they go on updating.

    Args:
        attribute: Returns an attribute of a wrapper or an env, or None. It may ask another process.
    """
    if attribute("ret_rms") is not None and (attribute("norm_obs") or attribute("norm_reward")):
        return ["VecNormalize"]
    if not attribute("_update_running_mean"):
        return []
    return [name for name, statistics in _STATISTICS.items() if attribute(statistics) is not None]


def normalizers_around(env: Any) -> list[str]:
    """Returns the `running_normalizers` among the layers of an env in this process."""
    return [name for layer in layers(env) for name in running_normalizers(getattr(layer, "__dict__", {}).get)]


def needed_by_the_model(env: Any) -> list[str]:
    """Returns the names of the wrappers that change observations or actions, innermost first."""
    changing = (
        *(gymnasium.ObservationWrapper, gymnasium.ActionWrapper),
        *(gymnasium.vector.VectorObservationWrapper, gymnasium.vector.VectorActionWrapper),
    )
    return [
        type(wrapper).__name__
        for wrapper, inner in reversed(list(itertools.pairwise(layers(env))))
        if isinstance(wrapper, changing)
        or (wrapper.observation_space, wrapper.action_space) != (inner.observation_space, inner.action_space)
    ]


def replaceable_normalizers(entries: Sequence[Any]) -> dict[int, str]:
    """Finds the entries of `env.wrappers` whose work the trainer's own normalizers can take over.

    Returns the setting that does so, by the entry's index. A normalizer is not among them if a later wrapper,
    such as one that clips, may depend on its scale.
    """
    addresses = [str(next(iter(entry), "") if isinstance(entry, dict) else entry) for entry in entries]
    names = [address.rpartition(":")[2] if address.startswith("gymnasium.") else "" for address in addresses]
    return {
        index: _NORMALIZERS[name]
        for index, name in enumerate(names)
        if name in _NORMALIZERS and _SCALE_FREE.issuperset(names[index:])
    }
