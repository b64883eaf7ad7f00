"""A `MultiAgentEnv` as an `Env` with the joint spaces of its roster."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import Space

from ppo_jax import spaces
from ppo_jax.envs.base import Behavior, Env, MultiAgentEnv, TimeStep
from ppo_jax.envs.checker import trace
from ppo_jax.envs.multi_agent import MAX_AGENTS, BehaviorGroup, MultiAgentSpec, blank, stacked
from ppo_jax.envs.params import resolve_params
from ppo_jax.errors import UsageError
from ppo_jax.spaces import BehaviorSpec


class JointAgentState(NamedTuple):
    env_state: Any
    active: dict[str, jax.Array]


def as_single_agent(env: Env) -> Env:
    """Any other env is returned as it is."""
    if not isinstance(env, MultiAgentEnv):
        return env
    # Under the user's name for it, which is the one that messages show.
    members = {"render": Env.render} if type(env).render is Env.render else {}
    return type(type(env).__name__, (JointAgentWrapper,), members)(env)


class JointAgentWrapper(Env):
    def __init__(self, env: MultiAgentEnv) -> None:
        self._env = env
        self.max_episode_steps, self.dt, self.default_params = (
            env.max_episode_steps,
            env.dt,
            env.default_params,
        )
        teams = {name: _team(name, behavior) for name, behavior in _behaviors(env).items()}
        self.action_space = MultiAgentSpec(teams).action_space()

        def look(key: jax.Array, params: Mapping[str, Any], action: Any) -> None:
            state, first = env.reset(key, params)
            for name, team in teams.items():
                spec = BehaviorSpec(*_spaces(team), masked=first[name].action_mask is not None)
                teams[name] = BehaviorGroup(spec, team.size)
            later = env.step(key, state, action, params)[1]
            for name, team in teams.items():
                teams[name] = BehaviorGroup(team.spec, team.size, tuple(sorted(later[name].metrics)))

        key, params = jax.eval_shape(jax.random.key, 0), resolve_params(env, {})
        with contextlib.suppress(Exception):  # the checker meets the same mistake, and has words for it
            jax.eval_shape(look, key, params, trace.step_arguments(self, None)[1])
        self.agent_spec = MultiAgentSpec(teams)
        self.observation_space = self.agent_spec.observation_space()

    def reset(self, key: jax.Array, params: Mapping[str, Any]) -> tuple[Any, TimeStep]:
        state, time_steps = self._checked(self._env.reset(key, params))
        firsts = {
            name: TimeStep(
                own.obs, action_mask=own.action_mask, active=True if own.active is None else own.active
            )
            for name, own in time_steps.items()
        }
        return self._packed(
            state, firsts, {name: jnp.zeros(team.size, bool) for name, team in self.agent_spec.items()}
        )

    def step(
        self, key: jax.Array, state: JointAgentState, action: Any, params: Mapping[str, Any]
    ) -> tuple[Any, TimeStep]:
        return self._packed(
            *self._checked(self._env.step(key, state.env_state, action, params)), state.active
        )

    def render(self, state: JointAgentState, params: Mapping[str, Any]) -> Any:
        return self._env.render(state.env_state, params)

    def _checked(self, result: Any) -> tuple[Any, Mapping[str, TimeStep]]:
        match result:
            case (state, Mapping() as found) if all(isinstance(own, TimeStep) for own in found.values()):
                if set(found) == set(self.agent_spec):
                    return state, found
        raise UsageError(f"return the state, and a dict with a TimeStep for each of {list(self.agent_spec)}.")

    def _packed(
        self, state: Any, time_steps: Mapping[str, TimeStep], acted: dict[str, jax.Array]
    ) -> tuple[JointAgentState, TimeStep]:
        obs = {
            name: _part(name, team, time_steps[name], acted[name]) for name, team in self.agent_spec.items()
        }
        active = {name: part["active"] for name, part in obs.items()}
        return JointAgentState(state, active), TimeStep(
            obs,
            reward=sum(jnp.abs(part["reward"]).sum() for part in obs.values()),  # for the checker alone
            terminated=~jnp.concatenate(list(active.values())).any(),
            # An array in place of False tells the collector that any step may truncate someone's episode.
            truncated=False
            if all(own.truncated is False for own in time_steps.values())
            else jnp.bool(False),
            action_mask=self.agent_spec.joint_mask(obs, jnp),
        )


def _part(name: str, team: BehaviorGroup, time_step: TimeStep, acted: jax.Array) -> dict[str, Any]:
    def each(field: str, value: Any, dtype: Any, *shape: int) -> jax.Array:
        array, wanted = jnp.asarray(value), (team.size, *shape)
        if array.shape not in (wanted, shape):
            raise UsageError(
                f"{name}'s {field} has shape {array.shape}. Give it shape {wanted}, a row for each agent."
            )
        return jnp.broadcast_to(array.astype(dtype), wanted)

    space = team.spec.observation_space
    if problem := next(trace.obs_problems(stacked(space, team.size), time_step.obs, f"{name}'s obs"), None):
        raise UsageError(f"{problem} That is one agent's space, after an axis for num_agents={team.size}.")
    if team.spec.masked != (time_step.action_mask is not None):
        raise UsageError(f"only one of reset and step gives {name} an action_mask. Give one in both.")

    terminated, truncated = (
        each(flag, getattr(time_step, flag), bool) for flag in ("terminated", "truncated")
    )
    present = acted if time_step.active is None else each("active", time_step.active, bool)
    active, cut = present & ~terminated & ~truncated, acted & truncated & ~terminated
    given = spaces.flatten(space, time_step.obs, "obs")
    seen = {
        path: jax.vmap(jnp.where, (0, 0, None))(
            active | cut, jnp.asarray(given[path], spaces.dtype_of(leaf)), blank(leaf)
        )
        for path, leaf in spaces.leaves(space, "obs").items()
    }
    part = {
        "obs": spaces.unflatten(space, seen, "obs"),
        "active": active,
        "acted": acted,
        "reward": jnp.where(acted, each("reward", time_step.reward, jnp.float32), 0.0),
        "terminated": acted & ~active & ~cut,
        "truncated": cut,
    }
    if team.spec.masked:
        choices = sum(spaces.branches(team.spec.action_space))
        part["mask"] = each("action_mask", time_step.action_mask, bool, choices) | ~active[:, None]
    if team.metrics:
        metrics = {
            key: each(f"metric {key}", time_step.metrics.get(key, 0), jnp.float32) for key in team.metrics
        }
        part["metrics"] = {key: jnp.where(acted, x, 0.0) for key, x in metrics.items()}
    return part


def _spaces(team: BehaviorGroup) -> tuple[Space, Space]:
    return team.spec.observation_space, team.spec.action_space


def _behaviors(env: MultiAgentEnv) -> Mapping[str, Behavior]:
    found = getattr(env, "behaviors", None)
    if not (isinstance(found, Mapping) and found and all(isinstance(b, Behavior) for b in found.values())):
        raise UsageError(
            f"{type(env).__name__} needs behaviors = "
            '{"name": pj.Behavior(observation_space, action_space, num_agents)}.'
        )
    return found


def _team(name: str, behavior: Behavior) -> BehaviorGroup:
    if type(behavior.num_agents) is not int or not 1 <= behavior.num_agents <= MAX_AGENTS:
        raise UsageError(
            f"{name}'s num_agents is {behavior.num_agents!r}. Give an int from 1 to {MAX_AGENTS:,}."
        )
    spaces.leaves(behavior.observation_space, f"{name}'s observation_space")
    spaces.leaves(behavior.action_space, f"{name}'s action_space")
    return BehaviorGroup(BehaviorSpec(behavior.observation_space, behavior.action_space), behavior.num_agents)
