"""Turns a PettingZoo env, parallel or turn-based, into a Gymnasium env with joint spaces."""

import numbers
import re
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.adapters.pettingzoo_steps import Agent, ParallelSteps, Step, TurnSteps
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.checks import EnvApiError, checked_obs
from ppo_jax.envs.host.metrics import AGENT_INFOS
from ppo_jax.envs.multi_agent import (
    FLAGS,
    MAX_GROUP_ID,
    STATE,
    TO_MOVE,
    MultiAgentSpec,
    Roster,
    placeholder,
    stack_space,
)
from ppo_jax.spaces import BehaviorSpec

MAX_STATE = 4096  # values. A larger state is a picture of the screen, which would slow every step.


def is_env(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    return bool(pettingzoo and isinstance(env, pettingzoo.ParallelEnv | pettingzoo.AECEnv))


def defaults(env: gymnasium.Env) -> dict[str, Any]:
    """Returns `EnvInfo.defaults` for any Gymnasium env. Hanabi's players take turns, and win together."""
    is_hanabi = isinstance(env.unwrapped, JointEnv) and str(env.metadata.get("name")).startswith("hanabi")
    return {"self_play": None} if is_hanabi else {}


def _steps_of(env: Any) -> ParallelSteps | TurnSteps:
    """An AEC env that says that its agents move at the same time is stepped so."""
    from pettingzoo import ParallelEnv
    from pettingzoo.utils.conversions import aec_to_parallel

    if isinstance(env, ParallelEnv):
        return ParallelSteps(env)
    is_simultaneous = getattr(env, "metadata", {}).get("is_parallelizable")
    return ParallelSteps(aec_to_parallel(env)) if is_simultaneous else TurnSteps(env)


def _by_behavior(env: Any) -> dict[str, list[Any]]:
    """Returns each behavior's agents. `player_0` and `player_1` are `player`, unless their spaces differ."""
    by_stem: dict[str, list[Any]] = {}
    for agent in env.possible_agents:
        by_stem.setdefault(re.sub(r"[_-]?\d+$", "", str(agent)) or spaces.AGENT, []).append(agent)
    behaviors: dict[str, list[Any]] = {}
    for stem, agents in by_stem.items():
        agent_spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in agents]
        if all(pair == agent_spaces[0] for pair in agent_spaces):
            behaviors[stem] = agents
        else:
            behaviors |= {str(agent): [agent] for agent in agents}
    return {re.sub(r"[^\w-]", "_", name): agents for name, agents in behaviors.items()}


def _state_size(env: Any) -> int:
    """Returns the number of values in the env's `state()`, or 0 if it has none that a critic can read."""
    try:
        state = np.asarray(env.state())
    except Exception:  # envs and wrappers without a state fail in many ways
        return 0
    return state.size if state.dtype.kind in "biuf" and state.size <= MAX_STATE else 0


def _info(step: Step, agent: Agent) -> Mapping[str, Any]:
    info = step.infos.get(agent)
    return info if isinstance(info, Mapping) else {}


def _is_group_id(value: object) -> bool:
    return isinstance(value, numbers.Integral) and 0 <= int(value) <= MAX_GROUP_ID


class JointEnv(gymnasium.Env):
    """A PettingZoo env as one Gymnasium env, with the joint spaces of `multi_agent`.

    Its episodes end by truncation, whatever the agents did. The joint observation holds each agent's reward
    and ending, and an episode's last observation is kept only if it was truncated.
    """

    def __init__(self, env: Any, with_state: bool = False) -> None:
        self.pettingzoo_env, self._steps, self._agents = env, _steps_of(env), _by_behavior(env)
        first = self._steps.reset(seed=0, options=None)
        self._state_size = _state_size(env) if with_state else 0
        self.agent_spec = MultiAgentSpec({name: self._roster(name, first) for name in self._agents})
        self._blanks = {}
        for name, roster in self.agent_spec.items():
            stacked = spaces.leaves(stack_space(roster.spec.observation_space, roster.size), "obs")
            self._blanks[name] = {path: placeholder(leaf) for path, leaf in stacked.items()}
        self.observation_space = self.agent_spec.observation_space()
        self.action_space = self.agent_spec.action_space()
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env.unwrapped, "render_mode", None)
        self._has_groups = any(roster.has_groups for roster in self.agent_spec.values())
        self._last = first
        self._groups: dict[Agent, int] = {}  # an agent that has left stays in its last

    def _roster(self, name: str, first: Step) -> Roster:
        env, agents, takes_turns = self.pettingzoo_env, self._agents[name], self._steps.takes_turns
        obs_space, action_space = env.observation_space(agents[0]), env.action_space(agents[0])
        spaces.leaves(obs_space, f"{name}'s observation space")  # which refuses an unsupported one
        # In a turn-based env only the first mover has shown its mask, and the others are taken to be alike.
        has_mask = takes_turns and masks.is_in_observations(obs_space)
        for agent in [*agents, *first.deciding] if takes_turns else agents:
            has_mask |= masks.find(first.obs.get(agent), first.infos.get(agent)) is not None
        return Roster(
            BehaviorSpec(obs_space, action_space, has_mask and bool(spaces.branches(action_space))),
            len(agents),
            takes_turns=takes_turns,
            has_groups=any(_is_group_id(_info(first, agent).get("group")) for agent in agents),
            state_size=self._state_size,
        )

    def __str__(self) -> str:
        return f"<PettingZoo {self.pettingzoo_env}>"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._groups = {}
        return self._observe(self._steps.reset(seed, options), acted=set())

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {}
        for name, agents in self._agents.items():
            space = self.agent_spec[name].spec.action_space
            leaves = spaces.flatten(space, action[name], "action")
            for i, agent in enumerate(agents):
                if agent in self._last.deciding:
                    agent_leaves = {path: leaf[i] for path, leaf in leaves.items()}
                    actions[agent] = spaces.unflatten(space, agent_leaves, "action")
        obs, info = self._observe(self._steps.step(actions), acted=self._last.in_play)
        return obs, 0.0, False, not self._last.in_play, info

    def _observe(self, step: Step, acted: set[Agent]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the joint observation after `step`, and its info. `acted` were in play before it."""
        self._last = step
        joint = {name: self._behavior_part(name, step, acted) for name in self._agents}
        if self._has_groups:
            self._add_groups(joint, step, acted)
        if self._state_size:
            state = self._state(is_read=bool(step.deciding or (step.truncated and step.obs)))
            for name, part in joint.items():
                part[STATE] = np.tile(state, (len(self._agents[name]), 1))
        agent_infos = [
            (name, i, step.infos.get(agent), agent not in step.in_play)
            for name, agents in self._agents.items()
            for i, agent in enumerate(agents)
            if agent in acted
        ]
        return joint, {masks.KEY: self.agent_spec.joint_mask(joint), AGENT_INFOS: agent_infos}

    def _behavior_part(self, name: str, step: Step, acted: set[Agent]) -> dict[str, Any]:
        """Returns one behavior's part of the joint observation."""
        agents, roster = self._agents[name], self.agent_spec[name]
        spec, obs = roster.spec, {path: leaf.copy() for path, leaf in self._blanks[name].items()}
        part: dict[str, Any] = {flag: np.zeros(len(agents), bool) for flag in FLAGS}
        rewards = [step.rewards.get(agent, 0) if agent in acted else 0 for agent in agents]
        part["reward"] = np.array(rewards, np.float32)
        if spec.masked:
            part["mask"] = np.ones((len(agents), sum(spaces.branches(spec.action_space))), bool)
        if roster.takes_turns:
            mover = next((i for i, agent in enumerate(agents) if agent in step.deciding), -1)
            part[TO_MOVE] = np.array([mover], np.float32)
        for i, agent in enumerate(agents):
            active, has_acted = agent in step.in_play, agent in acted
            truncated = has_acted and not active and agent in step.truncated
            part["active"][i], part["acted"][i], part["truncated"][i] = active, has_acted, truncated
            part["terminated"][i] = has_acted and not (active or truncated)
            if agent in step.deciding or (truncated and not roster.takes_turns):
                leaves = checked_obs(spec.observation_space, step.obs[agent], f"{agent}'s obs")
                for stacked, leaf in zip(obs.values(), leaves.values(), strict=True):
                    stacked[i] = leaf
            if agent in step.deciding and spec.masked:
                mask = masks.find(step.obs[agent], step.infos.get(agent))
                part["mask"][i] = masks.checked(spec.action_space, part["mask"].shape[1], mask)
        return part | {"obs": spaces.unflatten(spec.observation_space, obs, "obs")}

    def _add_groups(self, joint: Mapping[str, dict[str, Any]], step: Step, acted: set[Agent]) -> None:
        """Reads `group` and `group_reward` from the infos. Members that have left get their group's too."""
        paid = {x: info["group_reward"] for x in acted if "group_reward" in (info := _info(step, x))}
        by_group: dict[int, Any] = {}
        for agent, reward in paid.items():
            group = self._groups.get(agent, 0)
            if not group or (by_group.setdefault(group, reward) != reward and np.isfinite(reward)):
                why = f"another member of group {group} {by_group[group]}" if group else "no group"
                raise EnvApiError(
                    f"gave {agent} the group_reward {reward}, and {why}. Give all members of a group the same"
                )
        for name, agents in self._agents.items():
            if not self.agent_spec[name].has_groups:
                continue
            part = joint[name]
            rewards = [by_group.get(self._groups.get(agent, 0), 0) for agent in agents]
            part["group_reward"] = np.array(rewards, np.float32)
            part["reward"] += part["group_reward"]
            for agent in step.in_play.intersection(agents):
                if not _is_group_id(group := _info(step, agent).get("group", self._groups.get(agent, 0))):
                    raise EnvApiError(f"gave {agent} the group {group!r:.60}. Give a whole number from 0")
                self._groups[agent] = int(group)
            part["group"] = np.array([self._groups.get(agent, 0) for agent in agents])

    def _state(self, is_read: bool) -> np.ndarray:
        if not is_read:  # an env that has ended may have none
            return np.zeros(self._state_size, np.float32)
        state = np.asarray(self.pettingzoo_env.state(), np.float32).ravel()
        if state.size != self._state_size:
            raise EnvApiError(
                f"gave a state() of {state.size:,} values, after one of {self._state_size:,}. Keep its size, "
                "or set ppo.critic=own"
            )
        return state

    def render(self) -> Any:
        return self.pettingzoo_env.render()

    def close(self) -> None:
        self.pettingzoo_env.close()
