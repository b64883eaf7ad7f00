"""Runs a batch of copies of a JAX env, and adds the time limit and auto-reset."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from ppo_jax import spaces
from ppo_jax.envs.base import Env, EnvParams, TimeStep, abstract_action
from ppo_jax.envs.behaviors import BehaviorSplitter, Leaves, Observation, Transition
from ppo_jax.envs.metrics import Reductions
from ppo_jax.envs.multi_agent import TO_MOVE, TO_MOVE_HINT, MultiAgentSpec, multi_agent_spec
from ppo_jax.errors import TrainingError, UsageError, suggest
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.utils import devices, space_checks

# If an env's state and observation take no more than this, a reset for every step of a rollout is computed
# ahead in one batch. That keeps random number generation out of the sequential loop.
_BULK_RESET_BYTES = 256
# A GPU checks so few values one by one, within the step's own kernel. A reduction would take a launch.
_FEW_VALUES = 16
# The reward that marks a step with a fault, by what was not finite.
FAULT_MARKS = {"an observation": jnp.inf, "a reward": jnp.nan, "an observation from reset": -jnp.inf}

_Tree = TypeVar("_Tree")


class EnvState(NamedTuple):
    """The state of a batch of envs."""

    inner: Any  # the state that the env's `reset` and `step` return, with a leading env axis
    steps: jax.Array  # int32 [envs]: the steps taken in the current episode; -1 if its reset had a fault
    # For each of `EnvBatch.narrowed`, float32 [envs]: the first value that it could not hold, or else 0.
    misfits: dict[str, jax.Array]


class StepRandomness(NamedTuple):
    """What `EnvBatch.step` draws from. It has either `reset_keys` or `resets`."""

    step_keys: jax.Array  # [envs]
    reset_keys: jax.Array | None  # [envs]
    resets: (
        tuple[EnvState, Observation] | None
    )  # for a small env, each env's next episode, in case this one ends


class EnvBatch:
    """Resets and steps a batch of envs, as pure functions. Results and actions are by behavior.

    Args:
        params: Only their shapes and dtypes are used here. The methods take the values.
        max_episode_steps: Replaces the env's time limit.
        as_joint_agent: Treats a multi-agent env as its one joint agent, and does not split it by behavior.
        metrics: The setting `env.metrics`.

    Attributes:
        splitter: Converts between the batch of envs and each behavior's batch of agents.
        truncation_gap: The fewest steps between two truncations of one env; None if it is never truncated.
        state_bytes: The size of one env's state and observation.
        narrowed: The leaves of the observation that the env gives in wider integers than their uint8, and any
            `to_move`, each with its name in messages. Whoever steps the batch must stop at any of
            `EnvState.misfits`.
        step_operations: The number of equations in the jaxpr of a step, as a measure of its cost to compile.
    """

    def __init__(
        self,
        env: Env,
        params: EnvParams,
        max_episode_steps: int | None = None,
        as_joint_agent: bool = False,
        metrics: Reductions | None = None,
    ) -> None:
        self.env = env
        self.max_episode_steps = max_episode_steps or env.max_episode_steps
        self._obs_leaves = spaces.leaves(env.observation_space, "obs")
        rosters = multi_agent_spec(env) or MultiAgentSpec({})
        self.narrowed = {f"obs.{x}.{TO_MOVE}": f"{x}'s {TO_MOVE}" for x in rosters if rosters[x].takes_turns}
        self._movers = {name: space_checks.bounds(self._obs_leaves[name]) for name in self.narrowed}
        key = jax.eval_shape(jax.random.key, 0)
        state, observation, _ = jax.eval_shape(self._reset_one, key, params)
        spec = BehaviorSpec(env.observation_space, env.action_space, observation.mask is not None)
        self.state_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves((state, observation)))

        # The time step is read inside the trace, where a Python `False` can still be told from an array.
        def inspect_step(key: jax.Array, state: Any, action: Any, params: EnvParams) -> Any:
            state, time_step = env.step(key, state, action, params)
            self.truncation_gap = self.max_episode_steps if time_step.truncated is False else 1
            agent_spec = None if as_joint_agent else multi_agent_spec(env)
            self.splitter = BehaviorSplitter(spec, sorted(time_step.metrics), agent_spec, metrics)
            self._note_narrowed(time_step)
            return state, time_step

        traced_step = jax.make_jaxpr(inspect_step)(key, state, abstract_action(env.action_space), params)
        self.step_operations = _count_equations(traced_step.jaxpr)
        given = sorted({name for names in self.splitter.metric_names.values() for name in names})
        for name in metrics or ():
            if name not in given:
                raise UsageError(
                    f"env.metrics has {name}, which is not among the metrics of the env's step. "
                    f"{suggest(name, given)}"
                )

    def reset(self, keys: jax.Array, params: EnvParams) -> tuple[EnvState, dict[str, Observation]]:
        """Starts one env for each of `keys`."""
        state, observation = self._reset_batch(keys, params)
        return state, self.splitter.observations(observation)

    def start(self, keys: jax.Array, params: EnvParams) -> tuple[EnvState, dict[str, Observation]]:
        """Does what `reset` does, but holds back a NaN or an infinity, which the next step then reports."""
        state, observation = self._start_batch(keys, params)
        return state, self.splitter.observations(observation)

    def staggered(self, key: jax.Array, state: EnvState) -> EnvState:
        """Returns envs that have just started, each with a random part of its time limit used up."""
        assert self.max_episode_steps
        used = jax.random.randint(key, state.steps.shape, 0, self.max_episode_steps)
        return state._replace(steps=jnp.where(state.steps < 0, state.steps, used))

    def sample_randomness(self, keys: jax.Array, steps: int, params: EnvParams) -> StepRandomness:
        """Returns the `StepRandomness` of a whole rollout, `[steps, envs, ...]`, from a key for each env."""
        step_keys, reset_keys = jax.vmap(lambda key: jax.random.split(key, (2, steps)), out_axes=2)(keys)
        if self.state_bytes > _BULK_RESET_BYTES:
            return StepRandomness(step_keys, reset_keys, resets=None)
        resets = jax.vmap(self._start_batch, (0, None))(reset_keys, params)
        return StepRandomness(step_keys, reset_keys=None, resets=resets)

    def step(
        self, draws: StepRandomness, state: EnvState, actions: Mapping[str, Leaves], params: EnvParams
    ) -> tuple[EnvState, dict[str, Transition]]:
        """Takes one step, and then resets the envs whose episode ended.

        A fault terminates the episode of all its env's agents, with one of `FAULT_MARKS` as their reward.
        """
        stepped, transition = self._step_batch(draws.step_keys, state, self.splitter.actions(actions), params)
        mark = self.fault_marks(state, self.splitter.transitions(transition))
        if devices.is_gpu():  # which would recompute each unrolled step's state from a copy of the first's
            stepped = jax.lax.optimization_barrier(stepped)
        faulted = mark != 0
        ended = transition.terminated | transition.truncated | faulted
        going_on = (stepped, transition.next)

        def replace_ended(resets: tuple[EnvState, Observation]) -> tuple[EnvState, Observation]:
            fresh, observation = resets
            # What an episode with a fault would pass on may be the cause of that fault.
            inner = _select(faulted, fresh.inner, self.env._carry_over(stepped.inner, fresh.inner))
            fresh = fresh._replace(inner=inner, misfits=_first_of(stepped.misfits, fresh.misfits))
            return _select(ended, (fresh, observation), going_on)

        if draws.resets is not None:
            state, observation = replace_ended(draws.resets)
        else:
            reset_keys = draws.reset_keys
            assert reset_keys is not None
            state, observation = jax.lax.cond(
                ended.any(), lambda: replace_ended(self._start_batch(reset_keys, params)), lambda: going_on
            )
        transitions = self.splitter.transitions(transition._replace(next=observation))
        return state, {
            name: _marked(x, mark.repeat(self.splitter.agents[name])) for name, x in transitions.items()
        }

    def fault_marks(self, before: EnvState, transitions: Mapping[str, Transition]) -> jax.Array:
        """Returns for each env of a step one of `FAULT_MARKS`, or 0 if it had no fault.

        Nothing reads the observation that ends an episode for good, so that may be anything.
        """
        envs = len(before.steps)
        in_obs = in_reward = jnp.zeros(envs, bool)
        for x in transitions.values():
            in_obs |= (_has_non_finite(x.final_obs) & ~x.terminated).reshape(envs, -1).any(1)
            in_reward |= ~jnp.isfinite(x.reward).reshape(envs, -1).all(1)
        of_obs, of_reward, of_reset = FAULT_MARKS.values()
        return jnp.where(
            before.steps < 0, of_reset, jnp.where(in_obs, of_obs, jnp.where(in_reward, of_reward, 0.0))
        )

    def advance(
        self, keys: jax.Array, state: EnvState, actions: Mapping[str, Leaves], params: EnvParams
    ) -> tuple[EnvState, dict[str, Transition]]:
        """Takes one step without auto-reset, for callers that play a single episode in each env."""
        state, transition = self._step_batch(keys, state, self.splitter.actions(actions), params)
        return state, self.splitter.transitions(transition)

    def refuse_misfits(self, state: EnvState, envs: Any = True) -> None:
        """Raises TrainingError if one of `envs` (bool) has given a value that its uint8 leaf cannot hold."""
        for name, values in jax.device_get(state.misfits).items():
            if (found := values[(values != 0) & envs]).size:
                why = "which holds uint8. Clip it to 0..255, or make the space a float32 Box"
                why = f"the behavior's agents. {TO_MOVE_HINT}" if name in self._movers else why
                raise TrainingError(
                    f"The env gave {self.narrowed[name]} = {found[0]:.0f}, outside its space, {why}."
                )

    def _reset_batch(self, keys: jax.Array, params: EnvParams) -> tuple[EnvState, Observation]:
        inner, observation, misfits = jax.vmap(self._reset_one, (0, None))(keys, params)
        return EnvState(inner, jnp.zeros(len(keys), jnp.int32), misfits), observation

    def _start_batch(self, keys: jax.Array, params: EnvParams) -> tuple[EnvState, Observation]:
        state, observation = self._reset_batch(keys, params)
        # XLA takes seconds to check a constant observation as it compiles. On a GPU that saves launches.
        if self.state_bytes > _BULK_RESET_BYTES and not devices.is_gpu():
            observation = jax.lax.optimization_barrier(observation)
        steps = jnp.where(_has_non_finite(observation.obs), -1, state.steps)
        obs = {
            name: jnp.where(jnp.isfinite(x), x, jnp.zeros((), x.dtype)) for name, x in observation.obs.items()
        }
        return state._replace(steps=steps), observation._replace(obs=obs)

    def _step_batch(
        self, keys: jax.Array, state: EnvState, action: Leaves, params: EnvParams
    ) -> tuple[EnvState, Transition]:
        return jax.vmap(self._step_one, (0, 0, 0, None))(keys, state, action, params)

    def _reset_one(self, key: jax.Array, params: EnvParams) -> tuple[Any, Observation, Leaves]:
        state, time_step = self.env.reset(key, params)
        self._note_narrowed(time_step)
        misfits = self._misfits(time_step, is_read=True)
        return jax.tree.map(strip_weak_type, state), self._to_observation(time_step), misfits

    def _step_one(
        self, key: jax.Array, state: EnvState, action: Leaves, params: EnvParams
    ) -> tuple[EnvState, Transition]:
        nested_action = spaces.unflatten(self.env.action_space, action, "action")
        inner, time_step = self.env.step(key, state.inner, nested_action, params)
        steps = state.steps + 1
        terminated = jnp.asarray(time_step.terminated, bool)
        truncated = jnp.asarray(time_step.truncated, bool)
        if self.max_episode_steps is not None:
            truncated |= steps >= self.max_episode_steps
        observation = self._to_observation(time_step)
        metrics = {name: jnp.asarray(value, jnp.float32) for name, value in time_step.metrics.items()}
        transition = Transition(
            reward=jnp.asarray(time_step.reward, jnp.float32),
            terminated=terminated,
            truncated=truncated & ~terminated,
            metrics=metrics,
            final_obs=observation.obs,
            next=observation,
        )
        is_read = ~terminated & jnp.isfinite(transition.reward) & (state.steps >= 0)
        misfits = _first_of(state.misfits, self._misfits(time_step, is_read))
        return EnvState(jax.tree.map(strip_weak_type, inner, state.inner), steps, misfits), transition

    def _note_narrowed(self, time_step: TimeStep) -> None:
        flat = spaces.flatten(self.env.observation_space, time_step.obs, "obs")
        for name, leaf in self._obs_leaves.items():
            if is_narrowed(flat[name], leaf):
                whose = [x for x in multi_agent_spec(self.env) or () if name.startswith(f"obs.{x}.obs")]
                self.narrowed[name] = name.replace(f"obs.{whose[0]}.", f"{whose[0]}'s ", 1) if whose else name

    def _misfits(self, time_step: TimeStep, is_read: Any) -> Leaves:
        """Returns one env's `EnvState.misfits`. Beside a NaN they are part of that fault, and left to it."""
        if not self.narrowed:
            return {}
        flat = spaces.flatten(self.env.observation_space, time_step.obs, "obs")
        is_read &= ~_has_non_finite({name: jnp.asarray(x)[None] for name, x in flat.items()})[0]
        misfits = {}
        for name in self.narrowed:
            x = jnp.asarray(flat[name])
            low, high = (jnp.float32(extreme) for extreme in (x.min(initial=0), x.max(initial=0)))
            least, most = (bound.item() for bound in self._movers[name]) if name in self._movers else (0, 255)
            misfit = jnp.where(high > most, high, jnp.where(low < least, low, 0.0))
            misfits[name] = jnp.where(is_read, misfit, 0.0)
        return misfits

    def _to_observation(self, time_step: TimeStep) -> Observation:
        """Returns a time step's observation and mask, flat and in the dtypes of the space."""
        flat = spaces.flatten(self.env.observation_space, time_step.obs, "obs")
        obs = {
            name: jnp.asarray(flat[name], spaces.dtype_of(leaf)) for name, leaf in self._obs_leaves.items()
        }
        mask = time_step.action_mask
        return Observation(obs, None if mask is None else jnp.asarray(mask, bool))


def is_narrowed(value: Any, leaf: spaces.Leaf) -> bool:
    """Returns whether a value is for a leaf of uint8, and has a dtype that holds more."""
    return spaces.dtype_of(leaf) == jnp.uint8 and jnp.asarray(value).dtype not in (jnp.uint8, jnp.bool_)


def _first_of(earlier: Leaves, later: Leaves) -> Leaves:
    return {name: jnp.where(x != 0, x, later[name]) for name, x in earlier.items()}


def _select(condition: jax.Array, chosen: _Tree, other: _Tree) -> _Tree:
    """Returns the rows of `chosen` where `condition` is true, and elsewhere those of `other`."""
    return jax.tree.map(
        lambda x, y: x if x is y else jax.vmap(jax.lax.select)(condition, x, y), chosen, other
    )


def _has_non_finite(obs: Leaves) -> jax.Array:
    """Returns which rows of an observation hold a NaN or an infinity."""
    floats = [x for x in obs.values() if jnp.issubdtype(x.dtype, jnp.floating) and x.size]
    found = jnp.zeros(len(next(iter(obs.values()))), bool)
    for leaf in floats:
        rows = leaf.reshape(len(leaf), -1)
        if devices.is_gpu() and rows.shape[1] <= _FEW_VALUES:
            for column in rows.T:
                found |= ~jnp.isfinite(column)
        else:
            found |= ~jnp.isfinite(rows).all(1)
    return found


def _marked(transition: Transition, mark: jax.Array) -> Transition:
    faulted, env_done = mark != 0, transition.env_done
    return transition._replace(
        reward=jnp.where(faulted, mark, transition.reward),
        terminated=transition.terminated | faulted,
        truncated=transition.truncated & ~faulted,
        env_done=None if env_done is None else env_done | faulted,
    )


def strip_weak_type(leaf: Any, previous: Any = None) -> jax.Array:
    """Returns a leaf of an env's state as a strongly typed array, in the dtype of `previous` if given.

    Python scalars are weakly typed, and in a state they would cause a second compile.
    """
    leaf = jnp.asarray(leaf)
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    return jnp.asarray(leaf, (leaf if previous is None else previous).dtype)


def _count_equations(jaxpr: Jaxpr) -> int:
    """Returns the number of equations in a jaxpr, with those inside its calls, loops and branches."""
    nested = (inner for equation in jaxpr.eqns for inner in jaxprs_in_params(equation.params))
    return len(jaxpr.eqns) + sum(map(_count_equations, nested))
