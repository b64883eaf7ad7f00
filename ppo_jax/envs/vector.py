"""Many copies of a JAX env, with the time limit and auto-reset."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax import spaces
from ppo_jax.envs.base import Env, TimeStep
from ppo_jax.envs.behaviors import BehaviorSplitter, Observation, Transition
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.spaces import BehaviorSpec

EnvParams = Mapping[str, Any]

# A rollout's resets are made ahead in one batch while they take no more than this per env step.
# That keeps random number generation out of the sequential loop.
_BULK_RESET_BYTES = 256


class EnvState(NamedTuple):
    inner: Any  # the env's own state, batched
    steps: jax.Array  # int32 [envs], taken in this episode


class Draws(NamedTuple):
    """The randomness of a step: keys, and for a small env the new episodes that it may need."""

    step_keys: jax.Array
    reset_keys: jax.Array | None
    resets: tuple[Any, Observation] | None


def _strong(x: Any, like: Any = None) -> jax.Array:
    """An array that is not weakly typed: Python scalars in a state would cause a second compile."""
    x = jnp.asarray(x)
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    return jnp.asarray(x, (x if like is None else like).dtype)


class VectorEnv:
    """Pure functions over a batch of envs. Time steps and actions are keyed by behavior.

    Args:
        as_one: Treats an env with several agents as its one joint agent.

    Attributes:
        truncation_gap: The fewest steps between two truncations of one env; None if it has none.
        state_bytes: The size of one env's state and observation.
        step_operations: The number of traced operations in a step, as a measure of its code's size.
    """

    def __init__(
        self, env: Env, params: EnvParams, max_episode_steps: int | None = None, as_one: bool = False
    ) -> None:
        self.env = env
        self.max_episode_steps = max_episode_steps or env.max_episode_steps
        self._obs_leaves = spaces.leaves(env.observation_space, "obs")
        key = jax.eval_shape(jax.random.key, 0)
        state, first = jax.eval_shape(self._reset_one, key, params)
        spec = BehaviorSpec(env.observation_space, env.action_space, first.mask is not None)
        self.state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((state, first)))

        def probe(key: jax.Array, state: Any, action: dict[str, jax.Array], params: EnvParams) -> Any:
            state, time_step = env.step(
                key, state, spaces.unflatten(env.action_space, action, "action"), params
            )
            self.truncation_gap = self.max_episode_steps if time_step.truncated is False else 1
            self.splitter = BehaviorSplitter(
                spec, sorted(time_step.metrics), None if as_one else multi_agent_spec(env)
            )
            return state, time_step

        action = {
            name: jax.ShapeDtypeStruct(leaf.shape, spaces.dtype_of(leaf))
            for name, leaf in spaces.leaves(env.action_space, "action").items()
        }
        self.step_operations = str(jax.make_jaxpr(probe)(key, state, action, params)).count(" = ")

    def _observation(self, time_step: TimeStep) -> Observation:
        flat = spaces.flatten(self.env.observation_space, time_step.obs, "obs")
        obs = {
            name: jnp.asarray(flat[name], spaces.dtype_of(leaf)) for name, leaf in self._obs_leaves.items()
        }
        mask = time_step.action_mask
        return Observation(obs, None if mask is None else jnp.asarray(mask, bool))

    def _reset_one(self, key: jax.Array, params: EnvParams) -> tuple[Any, Observation]:
        state, time_step = self.env.reset(key, params)
        return jax.tree.map(_strong, state), self._observation(time_step)

    def _step_one(
        self, key: jax.Array, state: EnvState, action: dict[str, jax.Array], params: EnvParams
    ) -> tuple[EnvState, Transition]:
        nested = spaces.unflatten(self.env.action_space, action, "action")
        inner, time_step = self.env.step(key, state.inner, nested, params)
        steps = state.steps + 1
        terminated, truncated = (
            jnp.asarray(time_step.terminated, bool),
            jnp.asarray(time_step.truncated, bool),
        )
        if self.max_episode_steps is not None:
            truncated |= steps >= self.max_episode_steps
        observation = self._observation(time_step)
        metrics = {name: jnp.asarray(value, jnp.float32) for name, value in time_step.metrics.items()}
        reward = jnp.asarray(time_step.reward, jnp.float32)
        transition = Transition(
            reward, terminated, truncated & ~terminated, metrics, observation.obs, observation
        )
        return EnvState(jax.tree.map(_strong, inner, state.inner), steps), transition

    def _reset_all(self, keys: jax.Array, params: EnvParams) -> tuple[Any, Observation]:
        return jax.vmap(self._reset_one, (0, None))(keys, params)

    def _step_all(
        self, keys: jax.Array, state: EnvState, action: dict[str, jax.Array], params: EnvParams
    ) -> tuple[EnvState, Transition]:
        return jax.vmap(self._step_one, (0, 0, 0, None))(keys, state, action, params)

    def reset(self, keys: jax.Array, params: EnvParams) -> tuple[EnvState, dict[str, Observation]]:
        """Starts one env for each of `keys`."""
        inner, observation = self._reset_all(keys, params)
        return EnvState(inner, jnp.zeros(len(keys), jnp.int32)), self.splitter.observations(observation)

    def advance(
        self, keys: jax.Array, state: EnvState, actions: Mapping[str, dict[str, jax.Array]], params: EnvParams
    ) -> tuple[EnvState, dict[str, Transition]]:
        """One step with no reset, for those who play single episodes."""
        state, transition = self._step_all(keys, state, self.splitter.actions(actions), params)
        return state, self.splitter.transitions(transition)

    def draw(self, keys: jax.Array, steps: int, params: EnvParams) -> Draws:
        """The `Draws` of a whole rollout, `[steps, envs, ...]`, from a key for each env."""
        step_keys, reset_keys = jax.vmap(lambda key: jax.random.split(key, (2, steps)), out_axes=2)(keys)
        if self.state_bytes > _BULK_RESET_BYTES:
            return Draws(step_keys, reset_keys, None)
        return Draws(step_keys, None, jax.vmap(self._reset_all, (0, None))(reset_keys, params))

    def step(
        self, draws: Draws, state: EnvState, actions: Mapping[str, dict[str, jax.Array]], params: EnvParams
    ) -> tuple[EnvState, dict[str, Transition]]:
        """One step, after which envs whose episode ended start a new one."""
        state, transition = self._step_all(draws.step_keys, state, self.splitter.actions(actions), params)
        ended = transition.terminated | transition.truncated
        going_on = (state.inner, transition.next)

        def restart(fresh: tuple[Any, Observation]) -> tuple[Any, Observation]:
            return jax.tree.map(lambda new, old: jax.vmap(jax.lax.select)(ended, new, old), fresh, going_on)

        if draws.resets is not None:
            inner, observation = restart(draws.resets)
        else:
            keys = draws.reset_keys
            assert keys is not None
            inner, observation = jax.lax.cond(
                ended.any(), lambda: restart(self._reset_all(keys, params)), lambda: going_on
            )
        return EnvState(inner, jnp.where(ended, 0, state.steps)), self.splitter.transitions(
            transition._replace(next=observation)
        )
