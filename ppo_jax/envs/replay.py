"""Brings a saved fault about again, in this process, where a debugger can see it."""

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax.config.schema import Config
from ppo_jax.envs.batch import EnvState
from ppo_jax.envs.curriculum import LESSON
from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.jax_env import JaxEnv
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.spaces import Arrays, leaves


def replay(env: JaxEnv | HostEnv, config: Config, saved: Arrays) -> str | None:
    """Takes the steps that led to a fault. Returns what went wrong, or None if nothing did this time."""
    try:
        if isinstance(env, JaxEnv):
            return _replay_traced(env, config, saved)
        env.launch(1)
        env.replay(saved)
    except TrainingError as error:
        return str(error)
    except KeyError as missing:
        raise UsageError(f"The saved fault lacks {missing}, so it is not one of this env.") from None
    return None


def _replay_traced(env: JaxEnv, config: Config, saved: Arrays) -> str | None:
    """The last step is not compiled, so that `JAX_DEBUG_NANS=1` stops at the line that makes a NaN."""
    assert config.ppo.rollout_steps
    batch, last = env.for_training, int(saved["step"])
    params = {**env.params, **({LESSON: saved["lesson"]} if config.curriculum else {})}
    keys = jax.random.wrap_key_data(jnp.asarray(saved["key"][None]))
    shapes, structure = jax.tree.flatten(jax.eval_shape(batch.start, keys, params)[0])
    state: EnvState = jax.tree.unflatten(
        structure, [_as_leaf(saved[f"state.{i}"], x) for i, x in enumerate(shapes)]
    )

    def actions(step: int) -> dict[str, dict[str, jax.Array]]:
        return {
            name: {path: saved[f"{name}.{path}"][step] for path in leaves(spec.action_space, "action")}  # type: ignore[misc]
            for name, spec in env.info.specs.items()
        }

    randomness, take_step = (
        batch.sample_randomness(keys, config.ppo.rollout_steps, params),
        jax.jit(batch.step),
    )
    for step in range(last):
        state, _ = take_step(
            jax.tree.map(lambda x, step=step: x[step], randomness), state, actions(step), params
        )
    before = _non_finite({"state": state.inner})
    if state.steps[0] < 0:
        return f"{env.info.label} gave an observation from reset that is NaN or infinite. {_sentence(before)}"
    after, transitions = batch.advance(randomness.step_keys[last], state, actions(last), params)
    if not batch.fault_marks(state, transitions)[0]:
        return None
    gave = _non_finite({name: {"reward": x.reward, **x.final_obs} for name, x in transitions.items()})
    given = {name: {path: x.tolist() for path, x in xs.items()} for name, xs in actions(last).items()}
    return (
        f"{env.info.label} gave NaN or infinity in {', '.join(gave)}, "
        f"at step {after.steps[0]:,} of its episode.\n"
        f"The actions were {given}.\n"
        f"Before that step: {_sentence(before)}\n"
        f"After it: {_sentence(_non_finite({'state': after.inner}))}"
    )


def _as_leaf(array: np.ndarray, shape: jax.ShapeDtypeStruct) -> jax.Array | np.ndarray:
    is_key = jax.dtypes.issubdtype(shape.dtype, jax.dtypes.prng_key)
    leaf = jax.random.wrap_key_data(jnp.asarray(array[None])) if is_key else array[None]
    if leaf.shape != shape.shape:
        raise UsageError("The env's state has other shapes than at its fault, so that cannot be replayed.")
    return leaf


def _non_finite(tree: object) -> list[str]:
    """Returns the paths of the arrays that hold a NaN or an infinity."""
    return [
        jax.tree_util.keystr(path, simple=True, separator=".")
        for path, leaf in jax.tree.leaves_with_path(tree)
        if jax.dtypes.issubdtype(leaf.dtype, np.floating) and not np.isfinite(np.asarray(leaf)).all()
    ]


def _sentence(paths: list[str]) -> str:
    return f"NaN or infinity is in {', '.join(paths)}." if paths else "Its state is finite."
