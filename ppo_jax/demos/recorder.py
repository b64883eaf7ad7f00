"""The turns of episodes, as the arrays of demonstrations."""

from typing import Any

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.demos import files
from ppo_jax.envs.multi_agent import multi_agent_spec
from ppo_jax.inference.actors import MultiAgentActor
from ppo_jax.inference.episodes import Step


class DemoRecorder:
    """With several agents it follows those of the cast's own player. Each stay is an episode."""

    def __init__(self, env: gymnasium.Env, behavior: str | None, sample: bool) -> None:
        agent_spec = multi_agent_spec(env)
        self._spaces: Any = agent_spec[str(behavior)].spec if agent_spec else env
        self._taken = "sampled_action" if sample else "action"
        self._open: dict[int, list[dict[str, Any]]] = {}
        self._episodes: list[files.Arrays] = []

    def __len__(self) -> int:
        return len(self._episodes)

    def add(self, turn: Step, actor: Any) -> None:
        if not isinstance(actor, MultiAgentActor):
            return self._open.setdefault(0, []).append(
                self._row(turn.obs, turn.mask, turn.outputs, turn.reward)
            )
        before, after = turn.obs[actor.focus], turn.after[actor.focus]
        rows = self._row(before["obs"], before.get("mask"), actor.last[actor.focus], after["reward"])
        for i in np.flatnonzero(actor.ours & (before["active"] > 0)).tolist():
            self._open.setdefault(i, []).append({name: x[i] for name, x in rows.items()})
            if not after["active"][i]:
                self._close(i)

    def _row(self, obs: Any, mask: Any, outputs: dict[str, np.ndarray], reward: Any) -> dict[str, Any]:
        seen = spaces.flatten(self._spaces.observation_space, obs, "obs")
        leaves = spaces.leaves(self._spaces.observation_space, "obs")
        row = {name: np.array(seen[name], spaces.dtype_of(leaf)) for name, leaf in leaves.items()}
        for name, leaf in spaces.leaves(self._spaces.action_space, self._taken).items():
            row[name.removeprefix("sampled_")] = np.array(outputs[name], spaces.dtype_of(leaf))
        return (
            row
            | {"reward": np.float32(reward)}
            | ({} if mask is None else {"action_mask": np.array(mask, bool)})
        )

    def _close(self, agent: int) -> None:
        rows = self._open.pop(agent)
        episode = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        self._episodes.append(episode | {"ended": np.arange(len(rows)) == len(rows) - 1})

    def end(self, keep: bool = True) -> None:
        """Of the env's episode."""
        for agent in list(self._open) if keep else ():
            self._close(agent)
        self._open.clear()

    def arrays(self) -> files.Arrays:
        return files.joined(self._episodes)

    def summary(self) -> str:
        steps, total = (sum(f(episode["reward"]) for episode in self._episodes) for f in (len, np.sum))
        episodes = f"{len(self):,} episode{'s' * (len(self) != 1)}"
        return f"{episodes}, {steps:,} steps, mean return {total / max(len(self), 1):.5g}"
