"""Turns a PettingZoo parallel env into a Gymnasium env with joint spaces."""

import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host import masks
from ppo_jax.envs.host.checks import checked_obs
from ppo_jax.envs.host.metrics import AGENT_INFOS
from ppo_jax.envs.multi_agent import FLAGS, BehaviorGroup, MultiAgentSpec, placeholder, stack_space
from ppo_jax.errors import UsageError
from ppo_jax.spaces import BehaviorSpec


def is_parallel(env: Any) -> bool:
    """Returns whether `env` has PettingZoo's parallel interface, and refuses one with its AEC interface."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise UsageError(
            f"{env} has PettingZoo's turn-based interface. Name its parallel_env function instead."
        )
    return bool(pettingzoo and isinstance(env, pettingzoo.ParallelEnv))


def _group_by_behavior(env: Any) -> dict[str, list[Any]]:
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


class _ParallelStep(NamedTuple):
    """The result of a PettingZoo env's step. Each field is a dict by agent."""

    obs: Mapping[Any, Any]
    rewards: Mapping[Any, Any]
    terminations: Mapping[Any, Any]
    truncations: Mapping[Any, Any]
    infos: Mapping[Any, Any]


class JointEnv(gymnasium.Env):
    """A parallel env as one Gymnasium env, with the joint spaces of `multi_agent`.

    Its episodes end by truncation, whatever the agents did. The joint observation holds each agent's reward
    and ending, and an episode's last observation is kept only if it was truncated.
    """

    def __init__(self, env: Any) -> None:
        self.parallel_env, self._agents = env, _group_by_behavior(env)
        obs, infos = env.reset(seed=0)
        groups, self._blanks = {}, {}
        for name, agents in self._agents.items():
            obs_space, action_space = env.observation_space(agents[0]), env.action_space(agents[0])
            has_mask = any(masks.find(obs.get(agent), infos.get(agent)) is not None for agent in agents)
            spec = BehaviorSpec(obs_space, action_space, has_mask and bool(spaces.branches(action_space)))
            spaces.leaves(obs_space, f"{name}'s observation space")  # which refuses an unsupported one
            groups[name] = BehaviorGroup(spec, len(agents))
            stacked_leaves = spaces.leaves(stack_space(obs_space, len(agents)), "obs")
            self._blanks[name] = {path: placeholder(leaf) for path, leaf in stacked_leaves.items()}
        self.agent_spec = MultiAgentSpec(groups)
        self.observation_space = self.agent_spec.observation_space()
        self.action_space = self.agent_spec.action_space()
        self.metadata = dict(getattr(env, "metadata", {}))
        self.render_mode = getattr(env.unwrapped, "render_mode", None)
        self._active: set[Any] = set()

    def __str__(self) -> str:
        return f"<PettingZoo {self.parallel_env}>"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, infos = self.parallel_env.reset(seed=seed, options=options)
        self._active = set()
        return self._observe(_ParallelStep(obs, {}, {}, {}, infos))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {}
        for name, agents in self._agents.items():
            space = self.agent_spec[name].spec.action_space
            leaves = spaces.flatten(space, action[name], "action")
            for i, agent in enumerate(agents):
                if agent in self._active:
                    agent_leaves = {path: leaf[i] for path, leaf in leaves.items()}
                    actions[agent] = spaces.unflatten(space, agent_leaves, "action")
        obs, info = self._observe(_ParallelStep(*self.parallel_env.step(actions)))
        return obs, 0.0, False, not self._active, info

    def _observe(self, step: _ParallelStep) -> tuple[dict[str, Any], dict[str, Any]]:
        """Notes which agents are in play after `step`, and returns the joint observation and its info."""
        acted = self._active
        self._active = {
            agent
            for agent in self.parallel_env.agents
            if not (step.terminations.get(agent) or step.truncations.get(agent))
        }
        joint = {name: self._behavior_part(name, step, acted) for name in self._agents}
        agent_infos = [
            (name, i, step.infos.get(agent), agent not in self._active)
            for name, agents in self._agents.items()
            for i, agent in enumerate(agents)
            if agent in acted
        ]
        return joint, {masks.KEY: self.agent_spec.joint_mask(joint), AGENT_INFOS: agent_infos}

    def _behavior_part(self, name: str, step: _ParallelStep, acted: set[Any]) -> dict[str, Any]:
        """Returns one behavior's part of the joint observation."""
        agents, spec = self._agents[name], self.agent_spec[name].spec
        obs = {path: leaf.copy() for path, leaf in self._blanks[name].items()}
        part: dict[str, Any] = {flag: np.zeros(len(agents), bool) for flag in FLAGS}
        rewards = [step.rewards.get(agent, 0) if agent in acted else 0 for agent in agents]
        part["reward"] = np.array(rewards, np.float32)
        if spec.masked:
            part["mask"] = np.ones((len(agents), sum(spaces.branches(spec.action_space))), bool)
        for i, agent in enumerate(agents):
            active, has_acted = agent in self._active, agent in acted
            # Without a last observation there is no value to bootstrap from, so that counts as terminated.
            truncated = bool(
                has_acted
                and agent in step.obs
                and step.truncations.get(agent)
                and not step.terminations.get(agent)
            )
            part["active"][i], part["acted"][i], part["truncated"][i] = active, has_acted, truncated
            part["terminated"][i] = has_acted and not (active or truncated)
            if active or truncated:
                leaves = checked_obs(spec.observation_space, step.obs[agent], f"{agent}'s obs")
                for stacked, leaf in zip(obs.values(), leaves.values(), strict=True):
                    stacked[i] = leaf
            if active and spec.masked:
                mask = masks.find(step.obs[agent], step.infos.get(agent))
                part["mask"][i] = masks.checked(spec.action_space, part["mask"].shape[1], mask)
        return part | {"obs": spaces.unflatten(spec.observation_space, obs, "obs")}

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()
