"""A PettingZoo parallel env as a Gymnasium env with the joint spaces of its roster."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.host import masks
from ppo_jax.envs.multi_agent import FLAGS, BehaviorGroup, MultiAgentSpec, blank, stacked
from ppo_jax.errors import UsageError
from ppo_jax.spaces import BehaviorSpec


def is_parallel(env: Any) -> bool:
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo and isinstance(env, pettingzoo.AECEnv):
        raise UsageError(
            f"{env} has PettingZoo's turn-based interface. Name its parallel_env function instead."
        )
    return bool(pettingzoo and isinstance(env, pettingzoo.ParallelEnv))


def _behaviors(env: Any) -> dict[str, list[Any]]:
    """`player_0` and `player_1` are the behavior `player`, unless their spaces differ."""
    alike: dict[str, list[Any]] = {}
    for agent in env.possible_agents:
        alike.setdefault(re.sub(r"[_-]?\d+$", "", str(agent)) or spaces.AGENT, []).append(agent)
    found: dict[str, list[Any]] = {}
    for name, agents in alike.items():
        pairs = [(env.observation_space(agent), env.action_space(agent)) for agent in agents]
        found |= {name: agents} if pairs.count(pairs[0]) == len(pairs) else {str(a): [a] for a in agents}
    return {re.sub(r"[^\w-]", "_", name): agents for name, agents in found.items()}


def _mask(obs: Any, info: Any) -> Any:
    places = (place for place in (obs, info) if isinstance(place, Mapping))
    return next((place[masks.KEY] for place in places if place.get(masks.KEY) is not None), None)


class PettingZooAdapter(gymnasium.Env):
    """It ends by truncation, whatever its agents did, since only then is a last observation kept."""

    def __init__(self, env: Any) -> None:
        self._env, self._agents = env, _behaviors(env)
        obs, infos = env.reset(seed=0)
        teams = {}
        for name, agents in self._agents.items():
            action_space = env.action_space(agents[0])
            masked = any(_mask(obs.get(agent), infos.get(agent)) is not None for agent in agents)
            spec = BehaviorSpec(
                env.observation_space(agents[0]), action_space, masked and bool(spaces.branches(action_space))
            )
            spaces.leaves(spec.observation_space, f"{name}'s observation space")
            teams[name] = BehaviorGroup(spec, len(agents))
        self.agent_spec = MultiAgentSpec(teams)
        self.observation_space, self.action_space = (
            self.agent_spec.observation_space(),
            self.agent_spec.action_space(),
        )
        self.metadata, self.render_mode = dict(env.metadata), getattr(env.unwrapped, "render_mode", None)
        self._blanks = {
            name: {
                path: blank(leaf)
                for path, leaf in spaces.leaves(
                    stacked(team.spec.observation_space, team.size), "obs"
                ).items()
            }
            for name, team in teams.items()
        }
        self._active: set[Any] = set()

    def __str__(self) -> str:
        return f"<PettingZoo {self._env}>"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, infos = self._env.reset(seed=seed, options=options)
        self._active = set()
        return self._packed(obs, {}, {}, {}, infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {}
        for name, agents in self._agents.items():
            space = self.agent_spec[name].spec.action_space
            flat = spaces.flatten(space, action[name], "action")
            for i, agent in enumerate(agents):
                if agent in self._active:
                    actions[agent] = spaces.unflatten(
                        space, {path: x[i] for path, x in flat.items()}, "action"
                    )
        obs, info = self._packed(*self._env.step(actions))
        return obs, 0.0, False, not self._active, info

    def _packed(self, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> Any:
        acted, joint = self._active, {}
        self._active = {a for a in self._env.agents if not (terminations.get(a) or truncations.get(a))}
        for name, agents in self._agents.items():
            spec, seen = (
                self.agent_spec[name].spec,
                {path: x.copy() for path, x in self._blanks[name].items()},
            )
            part: dict[str, Any] = {flag: np.zeros(len(agents), bool) for flag in FLAGS}
            part["reward"] = np.array([rewards.get(a, 0) if a in acted else 0 for a in agents], np.float32)
            if spec.masked:
                part["mask"] = np.ones((len(agents), sum(spaces.branches(spec.action_space))), bool)
            for i, agent in enumerate(agents):
                active = agent in self._active
                cut = (
                    agent in acted
                    and agent in obs
                    and bool(truncations.get(agent))
                    and not terminations.get(agent)
                )
                part["active"][i], part["acted"][i], part["truncated"][i] = active, agent in acted, cut
                part["terminated"][i] = agent in acted and not (active or cut)
                for path, x in (
                    spaces.flatten(spec.observation_space, obs[agent], "obs").items() if active or cut else ()
                ):
                    seen[path][i] = x
                if active and spec.masked:
                    part["mask"][i] = masks.flattened(spec.action_space, _mask(obs[agent], infos.get(agent)))
            joint[name] = part | {"obs": spaces.unflatten(spec.observation_space, seen, "obs")}
        return joint, {masks.KEY: self.agent_spec.joint_mask(joint)}

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()
