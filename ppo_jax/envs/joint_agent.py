"""Presents a `MultiAgentEnv` as an ordinary `Env` with one joint agent.

`multi_agent` describes the joint observation and action.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ppo_jax import spaces
from ppo_jax.envs.base import Behavior, Env, EnvParams, MultiAgentEnv, TimeStep, abstract_action
from ppo_jax.envs.batch import is_narrowed
from ppo_jax.envs.checker import trace
from ppo_jax.envs.checker.findings import EnvCheckError
from ppo_jax.envs.multi_agent import MAX_AGENTS, TO_MOVE, MultiAgentSpec, Roster, placeholder, stack_space
from ppo_jax.envs.params import resolve_params
from ppo_jax.errors import UsageError
from ppo_jax.spaces import BehaviorSpec


class JointAgentState(NamedTuple):
    """The state of a `MultiAgentEnv`, and which of its agents are in play in the next step."""

    env_state: Any
    active: dict[str, jax.Array]  # bool [agents], by behavior
    group: dict[str, jax.Array] = {}  # int32 [agents], for each behavior that has groups


def as_single_agent(env: Env) -> Env:
    """Returns a `MultiAgentEnv` in a `JointAgentWrapper`, and any other env as it is.

    Raises:
        EnvCheckError: The env's `reset` or `step` has a mistake that keeps its joint spaces from being known.
    """
    if not isinstance(env, MultiAgentEnv):
        return env
    # Messages show the name of an env's class, and callers ask the class whether it overrides `render`.
    # So each env gets a subclass of the wrapper that answers both as the user's class would.
    members = {"render": Env.render} if type(env).render is Env.render else {}
    return type(type(env).__name__, (JointAgentWrapper,), members)(env)


class JointAgentWrapper(Env):
    """Packs the time steps of all agents into one joint observation.

    It tracks which agents are active, and its episode terminates when none is. Make one with
    `as_single_agent`.
    """

    def __init__(self, env: MultiAgentEnv) -> None:
        self.inner = env
        self.max_episode_steps = env.max_episode_steps
        self.dt, self.action_names = env.dt, getattr(env, "action_names", None)
        self.action_areas, self.shows_secrets = env.action_areas, env.shows_secrets
        self.default_params = env.default_params
        self.agent_spec = _add_what_it_reports(env, _read_behaviors(env))
        self.observation_space = self.agent_spec.observation_space()
        self.action_space = self.agent_spec.action_space()

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[JointAgentState, TimeStep]:
        env_state, time_steps = _unpack_result(self.inner.reset(key, params), self.agent_spec)
        # A reset's rewards, endings and metrics are ignored, and by default all agents start active.
        time_steps = {
            name: TimeStep(
                time_step.obs,
                action_mask=time_step.action_mask,
                active=True if time_step.active is None else time_step.active,
                to_move=time_step.to_move,
                group=time_step.group,
            )
            for name, time_step in time_steps.items()
        }
        acted = {name: jnp.zeros(roster.size, bool) for name, roster in self.agent_spec.items()}
        return self._join(env_state, time_steps, acted, last_groups={})

    def step(
        self, key: jax.Array, state: JointAgentState, action: Any, params: EnvParams
    ) -> tuple[JointAgentState, TimeStep]:
        result = self.inner.step(key, state.env_state, action, params)
        env_state, time_steps = _unpack_result(result, self.agent_spec)
        return self._join(env_state, time_steps, state.active, state.group)

    def render(self, state: JointAgentState, params: EnvParams) -> Any:
        return self.inner.render(state.env_state, params)

    def _join(
        self,
        env_state: Any,
        time_steps: Mapping[str, TimeStep],
        acted: Mapping[str, jax.Array],
        last_groups: Mapping[str, jax.Array],
    ) -> tuple[JointAgentState, TimeStep]:
        """Returns the state and the time step of the joint agent, from those of the env."""
        obs = {
            name: _pack_behavior(name, roster, time_steps[name], acted[name], last_groups.get(name))
            for name, roster in self.agent_spec.items()
        }
        active = {name: entries["active"] for name, entries in obs.items()}
        groups = {name: entries["group"] for name, entries in obs.items() if "group" in entries}
        never_truncates = all(time_step.truncated is False for time_step in time_steps.values())
        return JointAgentState(env_state, active, groups), TimeStep(
            obs,
            # Only the checker reads this reward, to see whether any agent ever gets one.
            reward=sum(jnp.abs(entries["reward"]).sum() for entries in obs.values()),
            terminated=~jnp.concatenate(list(active.values())).any(),
            # An array in place of False tells `EnvBatch` that any step may truncate an agent's episode.
            truncated=False if never_truncates else jnp.bool(False),
            action_mask=self.agent_spec.joint_mask(obs, jnp),
        )


def _read_behaviors(env: MultiAgentEnv) -> MultiAgentSpec:
    """Checks `env.behaviors`, and returns it as a spec of only the spaces and the numbers of agents."""
    behaviors = getattr(env, "behaviors", None)
    is_dict = isinstance(behaviors, Mapping)
    if not (is_dict and behaviors and all(isinstance(value, Behavior) for value in behaviors.values())):
        raise UsageError(
            f"{type(env).__name__} needs behaviors = "
            '{"name": pj.Behavior(observation_space, action_space, num_agents)}.'
        )
    rosters = {}
    for name, behavior in behaviors.items():
        if type(behavior.num_agents) is not int or not 1 <= behavior.num_agents <= MAX_AGENTS:
            raise UsageError(
                f"{name}'s num_agents is {behavior.num_agents!r}. Give an int from 1 to {MAX_AGENTS:,}."
            )
        # These two calls refuse a space that is not supported.
        spaces.leaves(behavior.observation_space, f"{name}'s observation_space")
        spaces.leaves(behavior.action_space, f"{name}'s action_space")
        spec = BehaviorSpec(behavior.observation_space, behavior.action_space)
        rosters[name] = Roster(spec, behavior.num_agents)
    return MultiAgentSpec(rosters)


def _add_what_it_reports(env: MultiAgentEnv, declared: MultiAgentSpec) -> MultiAgentSpec:
    """Traces a reset and a step, to find each behavior's masks, metrics, turns and groups."""
    if problems := list(trace.signature_problems(env)):
        raise EnvCheckError(env, problems)
    rosters = {}

    def reset_and_step(key: jax.Array, params: EnvParams, action: Any) -> None:
        with trace.explain_errors(env, "reset", params):
            state, after_reset = _unpack_result(env.reset(key, params), declared)
            if problem := next(trace.state_problems(state), None):
                raise UsageError(problem)
        state = jax.tree.map(jnp.asarray, state)  # as in training, `step` gets jax arrays only
        with trace.explain_errors(env, "step", params):
            _, after_step = _unpack_result(env.step(key, state, action, params), declared)
            for name, time_step in after_step.items():
                if problem := trace.metrics_problem(time_step.metrics):
                    raise UsageError(f"{name}'s {problem}")
        for name, roster in declared.items():
            first = after_reset[name]
            rosters[name] = Roster(
                dataclasses.replace(roster.spec, masked=first.action_mask is not None),
                roster.size,
                tuple(sorted(after_step[name].metrics)),
                takes_turns=first.to_move is not None,
                has_groups=first.group is not None,
            )

    key = jax.eval_shape(jax.random.key, 0)
    jax.eval_shape(reset_and_step, key, resolve_params(env, {}), abstract_action(declared.action_space()))
    return MultiAgentSpec(rosters)


def _unpack_result(result: Any, behaviors: Collection[str]) -> tuple[Any, Mapping[str, TimeStep]]:
    """Returns the state and the time steps from `reset` or `step`, after checking their form.

    The checker puts the method's name before the message of a `UsageError`, here and in `_pack_behavior`.
    """
    match result:
        case (state, Mapping() as time_steps) if set(time_steps) == set(behaviors):
            if all(isinstance(time_step, TimeStep) for time_step in time_steps.values()):
                return state, time_steps
    raise UsageError(f"return the state, and a dict with a TimeStep for each of {list(behaviors)}.")


def _pack_behavior(
    name: str, roster: Roster, time_step: TimeStep, acted: jax.Array, last_group: jax.Array | None
) -> dict[str, Any]:
    """Returns one behavior's entries of the joint observation.

    Args:
        acted: bool `[agents]`, which agents were active in the step that gave `time_step`.
        last_group: Their groups in that step. None at a reset.
    """

    def per_agent(field: str, value: Any, dtype: Any, *shape: int) -> jax.Array:
        """Returns `value` as `[agents, *shape]`. A value without the agent axis applies to all agents."""
        array, full_shape = jnp.asarray(value), (roster.size, *shape)
        if array.shape not in (full_shape, shape):
            raise UsageError(
                f"{name}'s {field} has shape {array.shape}. Give it shape {full_shape}, a row for each agent."
            )
        return jnp.broadcast_to(array.astype(dtype), full_shape)

    space = roster.spec.observation_space
    if problem := next(
        trace.obs_problems(stack_space(space, roster.size), time_step.obs, f"{name}'s obs"), None
    ):
        raise UsageError(f"{problem} That is one agent's space, after an axis for num_agents={roster.size}.")
    if roster.spec.masked != (time_step.action_mask is not None):
        raise UsageError(f"only one of reset and step gives {name} an action_mask. Give one in both.")
    _check_turns_and_groups(name, roster, time_step)

    terminated = per_agent("terminated", time_step.terminated, bool)
    truncated = per_agent("truncated", time_step.truncated, bool)
    present = acted if time_step.active is None else per_agent("active", time_step.active, bool)
    active = present & ~terminated & ~truncated
    truncated = acted & truncated & ~terminated
    decides = active & (jnp.arange(roster.size) == time_step.to_move) if roster.takes_turns else active

    # An absent agent's observation may be anything, even NaN. A truncated agent's is kept, to bootstrap from.
    is_read = decides if roster.takes_turns else active | truncated
    raw_obs = spaces.flatten(space, time_step.obs, "obs")
    obs = {}
    for path, leaf in spaces.leaves(space, "obs").items():
        # `EnvBatch` narrows wider integers to uint8 itself, and sees that they fit.
        value = jnp.asarray(
            raw_obs[path], None if is_narrowed(raw_obs[path], leaf) else spaces.dtype_of(leaf)
        )
        obs[path] = jax.vmap(jnp.where, (0, 0, None))(is_read, value, placeholder(leaf))
    entries = {
        "obs": spaces.unflatten(space, obs, "obs"),
        "active": active,
        "acted": acted,
        "reward": jnp.where(acted, per_agent("reward", time_step.reward, jnp.float32), 0.0),
        "terminated": acted & ~active & ~truncated,  # also an agent that merely stopped being active
        "truncated": truncated,
    }
    if roster.spec.masked:
        # An absent agent is allowed every choice, so that its action distribution stays defined.
        num_choices = sum(spaces.branches(roster.spec.action_space))
        entries["mask"] = (
            per_agent("action_mask", time_step.action_mask, bool, num_choices) | ~decides[:, None]
        )
    if roster.takes_turns:
        entries[TO_MOVE] = jnp.where(active.any(), jnp.float32(time_step.to_move), -1)[None]
    if roster.has_groups:
        group = per_agent("group", last_group if time_step.group is None else time_step.group, jnp.int32)
        # One who has left stays a member of its last group, whatever the env says of it now.
        entries["group"] = group if last_group is None else jnp.where(active, group, last_group)
        shared = 0.0 if time_step.group_reward is None else time_step.group_reward
        entries["group_reward"] = per_agent("group_reward", shared, jnp.float32)
        entries["reward"] += entries["group_reward"]
    if roster.metrics:
        metrics = {
            key: per_agent(f"metric {key}", time_step.metrics.get(key, 0), jnp.float32)
            for key in roster.metrics
        }
        entries["metrics"] = {key: jnp.where(acted, value, 0.0) for key, value in metrics.items()}
    return entries


def _check_turns_and_groups(name: str, roster: Roster, time_step: TimeStep) -> None:
    if roster.takes_turns != (time_step.to_move is not None):
        raise UsageError(f"only one of reset and step gives {name} a to_move. Give one in both.")
    if not roster.has_groups and (time_step.group is not None or time_step.group_reward is not None):
        raise UsageError(
            f"{name} has a group or a group_reward, but reset gives {name} no group. Give it there, as an "
            "int for each agent."
        )
    for field in ("to_move", "group"):
        if (value := getattr(time_step, field)) is None:
            continue
        array = jnp.asarray(value)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise UsageError(f"{name}'s {field} is {array.dtype}. Give it as an int.")
        if field == "to_move" and array.shape:
            raise UsageError(f"{name}'s to_move has shape {array.shape}. Give the index of one agent.")
