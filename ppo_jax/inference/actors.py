"""Who plays each agent of an env with several, as one actor for its joint observation."""

import copy
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ppo_jax import spaces
from ppo_jax.envs.multi_agent import MultiAgentSpec
from ppo_jax.errors import UsageError, suggest
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.load import load_policy
from ppo_jax.run.directory import PathLike, RunDirectory
from ppo_jax.spaces import BehaviorSpec

Outputs = dict[str, np.ndarray]


class Actor(Protocol):
    """What `OnnxPolicy` offers for a batch."""

    def outputs(self, obs: Any, action_mask: Any = None) -> Outputs: ...
    def reset(self, ended: Any = None) -> None: ...


class FunctionActor:
    """A player from a function of one agent's observation and mask. It takes one observation or a batch."""

    def __init__(self, spec: BehaviorSpec, act: Callable[[Any, Any], Any], batched: bool = True) -> None:
        self._spec, self._act, self._batched = spec, act, batched

    def outputs(self, obs: Any, action_mask: Any = None) -> Outputs:
        if not self._batched:
            return self._one(obs, action_mask)
        flat = spaces.flatten(self._spec.observation_space, obs, "obs")
        rows = [
            self._one(
                spaces.unflatten(
                    self._spec.observation_space, {name: x[i] for name, x in flat.items()}, "obs"
                ),
                None if action_mask is None else action_mask[i] > 0,
            )
            for i in range(len(next(iter(flat.values()))))
        ]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def _one(self, obs: Any, mask: Any) -> Outputs:
        action = spaces.flatten(self._spec.action_space, self._act(obs, mask), "action")
        return {start + name: np.asarray(x) for name, x in action.items() for start in ("", "sampled_")}

    def reset(self, ended: Any = None) -> None:
        pass


def random_actor(spec: BehaviorSpec, seed: int) -> FunctionActor:
    """Each allowed action is equally likely."""
    leaves, random = copy.deepcopy(spaces.leaves(spec.action_space, "action")), np.random.default_rng(seed)
    for i, leaf in enumerate(leaves.values()):
        leaf.seed(seed + i)

    def act(obs: Any, mask: Any) -> Any:
        return spaces.unflatten(spec.action_space, spaces.random_action(leaves, mask, random), "action")

    return FunctionActor(spec, act)


class MultiAgentActor:
    """The behavior in `focus` may have a `rival`. The two then take the halves of its agents in turn.

    Attributes:
        last: Each behavior's outputs at the last step, with a row for each agent.
        ours: Which agents of the focus its own player has in this episode.
    """

    def __init__(
        self, agent_spec: MultiAgentSpec, players: Mapping[str, Actor], focus: str, rival: Actor | None = None
    ) -> None:
        self.agent_spec, self.players, self.focus, self.rival = agent_spec, players, focus, rival
        self.last: dict[str, Outputs] = {}
        self._episodes = -1
        self.reset()
        self._episodes = -1

    def reset(self) -> None:
        self._episodes += 1
        size = self.agent_spec[self.focus].size
        self.ours = (
            (np.arange(size) >= size // 2) == bool(self._episodes % 2) if self.rival else np.ones(size, bool)
        )
        for player in filter(None, [*self.players.values(), self.rival]):
            player.reset()

    def label(self, behavior: str) -> str:
        player = self.players[behavior]
        return f"step {player.step:,}" if isinstance(player, OnnxPolicy) else "random"

    def outputs(self, obs: Any, action_mask: Any = None) -> Outputs:
        joint = {}
        for name, player in self.players.items():
            own = self.last[name] = _asked(player, obs[name])
            theirs = _asked(self.rival, obs[name]) if self.rival and name == self.focus else None
            for start in ("action", "sampled_action"):
                for path in spaces.leaves(self.agent_spec[name].spec.action_space, start):
                    chosen = (
                        own[path] if theirs is None else np.where(self.ours, own[path].T, theirs[path].T).T
                    )
                    joint[f"{start}.{name}{path.removeprefix(start)}"] = chosen
        return joint

    def gains(self, obs: Any) -> dict[str, dict[str, float]]:
        """By behavior, the means over its agents of what the step that led to `obs` gave."""
        found = {}
        for name, part in obs.items():
            named = {"episode_return": part["reward"], "episode_length": part["acted"]}
            named |= {f"env/{key}": x for key, x in part.get("metrics", {}).items()}
            rows = self.ours if name == self.focus else slice(None)
            found[name] = {key: float(np.mean(x[rows])) for key, x in named.items()}
        return found


def _asked(player: Actor, part: Mapping[str, Any]) -> Outputs:
    player.reset(~np.asarray(part["acted"], bool))  # whoever has just joined has no memory
    return player.outputs(part["obs"], part.get("mask"))


def multi_agent_actor(
    agent_spec: MultiAgentSpec, source: PathLike, policy: OnnxPolicy, against: str | None, seed: int
) -> MultiAgentActor:
    """`policy` drives its behavior. The others come from the same checkpoint, or else from `against`.

    Args:
        against: `random`, a run, a model, or `latest`, `best` or a step of `source`. Where the run used
            self-play, or the env has one behavior, it plays the other side.
    """
    focus, run = policy.metadata["behavior"], Path(source).expanduser()
    if focus not in agent_spec:
        raise UsageError(
            f"The model drives {focus}, which this env does not have. {suggest(focus, agent_spec)}"
        )
    is_run = os.path.isdir(run)

    def player(name: str, who: str | None) -> Actor:
        if who is None and is_run:
            return load_policy(run, policy.step, name)
        if who in (None, "random"):
            return random_actor(agent_spec[name].spec, seed + list(agent_spec).index(name))
        assert who is not None
        if is_run and (who in ("latest", "best") or who.isdigit()):
            return load_policy(run, who, name)
        if not os.path.exists(Path(who).expanduser()):
            choices = "random, latest, best, a step, " if is_run else "random, "
            raise UsageError(
                f"--against is {who}, which does not exist. Give {choices}a run or an .onnx file."
            )
        return load_policy(who, None, name if os.path.isdir(Path(who).expanduser()) else None)

    settings = RunDirectory.open(run).config().self_play if is_run else None
    plays_itself = bool(settings and settings.behavior in (None, focus))
    rival = None
    if plays_itself or (against and len(agent_spec) == 1):
        if agent_spec[focus].size % 2:
            raise UsageError(f"--against needs other behaviors or two equal sides, and {focus} has neither.")
        rival = player(focus, against or "random")
    players = {
        name: policy if name == focus else player(name, None if rival else against) for name in agent_spec
    }
    for name, own in [*players.items(), (focus, rival)]:
        if isinstance(own, OnnxPolicy):
            own.check_fit(agent_spec[name].spec)
    return MultiAgentActor(agent_spec, players, focus, rival)
