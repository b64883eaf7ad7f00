"""One model playing in one env."""

import base64
import collections
import io
from typing import Any

import gymnasium
import numpy as np

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import MultiAgentActor
from ppo_jax.inference.episodes import Episode, Step
from ppo_jax.inference.video import picture
from ppo_jax.watch.models import Model

TRACE_STEPS = 120
MAX_SHOWN = 16  # features in the traces, and branches or continuous actions


class Panel:
    """With several agents, its numbers are those of the first in play among the cast's own."""

    def __init__(self, env: gymnasium.Env, model: Model, actor: Any) -> None:
        self.env, self.model, self.actor = env, model, actor
        self._renders, self._note = env.render_mode == "rgb_array", ""
        self._trace: collections.deque[np.ndarray] = collections.deque(maxlen=TRACE_STEPS)
        self._outputs: dict[str, np.ndarray] = {}
        self._sampled = False
        self._last_return: float | None = None
        self.episode: Episode

    @property
    def _spaces(self) -> Any:
        return (
            self.actor.agent_spec[self.actor.focus].spec
            if isinstance(self.actor, MultiAgentActor)
            else self.env
        )

    def begin(self, seed: int) -> None:
        self.episode, self._outputs = Episode(self.env, seed), {}
        self.actor.reset()
        self._trace.clear()

    def step(self, sample: bool) -> Step:
        turn, actor, self._sampled = self.episode.step(self.actor, sample), self.actor, sample
        obs, self._outputs, row = turn.obs, turn.outputs, ()
        if isinstance(actor, MultiAgentActor):
            obs, row = obs[actor.focus]["obs"], (actor.ours & (obs[actor.focus]["active"] > 0)).argmax()
            self._outputs = {name: x[row] for name, x in actor.last[actor.focus].items()}
        leaves = (
            np.asarray(x)[row] for x in spaces.flatten(self._spaces.observation_space, obs, "obs").values()
        )
        self._trace.append(np.concatenate([np.ravel(x)[:MAX_SHOWN] for x in leaves], dtype=float)[:MAX_SHOWN])
        if self.episode.ended:
            self._last_return = self.episode.total
        return turn

    def numbers(self) -> dict[str, Any]:
        outputs = self._outputs
        return {
            "step": self.model.step,
            "episode_step": self.episode.length,
            "episode_return": _plain(self.episode.total),
            "last_return": _plain(self._last_return),
            "ended": self.episode.ended,
            "value": _plain(outputs.get("value")),
            "branches": self._branches(outputs) if "action_probs" in outputs else [],
            "continuous": self._continuous(outputs) if "action_mean" in outputs else [],
        }

    def _taken(self, outputs: dict[str, np.ndarray], continuous: bool) -> list[tuple[Any, np.ndarray]]:
        leaves = spaces.leaves(self._spaces.action_space, "sampled_action" if self._sampled else "action")
        return [
            (leaf, np.ravel(outputs[name]))
            for name, leaf in leaves.items()
            if isinstance(leaf, gymnasium.spaces.Box) == continuous
        ]

    def _branches(self, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        sizes, taken = spaces.branches(self._spaces.action_space), self._taken(outputs, False)
        chosen = np.concatenate([x - spaces.choices(leaf)[1] for leaf, x in taken])
        probs = np.split(outputs["action_probs"], np.cumsum(sizes)[:-1])
        pairs = zip(probs[:MAX_SHOWN], chosen.tolist(), strict=False)
        return [{"probs": _plain(own), "chosen": index} for own, index in pairs]

    def _continuous(self, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        rows = [(x, np.ravel(leaf.low), np.ravel(leaf.high)) for leaf, x in self._taken(outputs, True)]
        table = np.vstack([np.hstack(rows), outputs["action_mean"], outputs["action_std"]]).T[:MAX_SHOWN]
        return [dict(zip(("taken", "low", "high", "mean", "std"), _plain(row), strict=True)) for row in table]

    def scene(self) -> dict[str, Any]:
        """The env's own picture, or else traces of its observations."""
        if self._renders:
            try:
                picture(self.env).save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
                return {"picture": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
            except UsageError as error:
                self._renders, self._note = False, str(error)
        leaves = spaces.leaves(self._spaces.observation_space, "obs")
        names = [
            f"{name}[{i}]" if leaf.shape else name
            for name, leaf in leaves.items()
            for i in range(min(int(np.prod(leaf.shape or ())), MAX_SHOWN))
        ]
        traces = dict(zip(names, _plain(np.array(self._trace).T), strict=False))
        return {"traces": traces, "trace_steps": TRACE_STEPS, "note": self._note}


def _plain(value: Any) -> Any:
    """Strict JSON, with few digits."""
    if np.ndim(value):
        return [_plain(x) for x in value]
    return None if value is None or not np.isfinite(value) else float(f"{value:.6g}")
