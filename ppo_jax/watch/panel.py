"""This module holds a panel of the viewer: one model playing in one env."""

import base64
import collections
import io
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import Arrays, Players
from ppo_jax.inference.envs import EpisodeEnv
from ppo_jax.inference.episodes import EpisodeRunner, Step
from ppo_jax.inference.video import render_image
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.watch.models import ModelFile

TRACE_STEPS = 120
MAX_SHOWN = 16  # features in the traces, and branches or continuous actions


class Panel:
    """A Panel plays in a batch of one env, and gives the page its numbers and its picture.

    With several agents, it shows the outputs of the focus's first agent that is in play and not the
    opponent's. The page's JSON lists the panels as `seats`.
    """

    def __init__(self, env: EpisodeEnv, model: ModelFile, players: Players) -> None:
        self.env, self.model, self.runner = env, model, EpisodeRunner(env, players)
        self._renders, self._render_error = env.can_render, ""
        self._trace: collections.deque[np.ndarray] = collections.deque(maxlen=TRACE_STEPS)
        self._outputs: Arrays = {}
        self._last_return: float | None = None

    @property
    def ended(self) -> bool:
        return not self.runner.playing[0]

    @property
    def _spec(self) -> BehaviorSpec:
        return self.env.splitter.specs[self.runner.players.focus]

    @property
    def _episode_return(self) -> float:
        return float(self.runner.totals[self.runner.players.focus].returns[0])

    def start(self, seed: int, swap_sides: bool) -> None:
        """Starts episode 0 of `seed`, so that the seed which the page shows gives the same one in a video."""
        self.runner.start(seed, swap_sides=swap_sides)
        self._outputs = {}
        self._trace.clear()

    def step(self, sample: bool) -> Step:
        step, focus = self.runner.step(sample), self.runner.players.focus
        obs, _, active = step.observations[focus]
        agent = 0 if active is None else (step.scored & active).argmax()
        self._outputs = {name: output[agent] for name, output in step.outputs[focus].items()}
        features = [
            np.ravel(obs[name][agent])[:MAX_SHOWN]
            for name in spaces.leaves(self._spec.observation_space, "obs")
        ]
        self._trace.append(np.concatenate(features, dtype=float)[:MAX_SHOWN])
        if self.ended:
            self._last_return = self._episode_return
        return step

    def numbers(self) -> dict[str, Any]:
        """Returns the panel's entry in the page's `seats`."""
        outputs = self._outputs
        return {
            "step": self.model.step,
            "episode_step": int(self.runner.lengths[0]),
            "episode_return": _rounded(self._episode_return),
            "last_return": _rounded(self._last_return),
            "ended": self.ended,
            "value": _rounded(outputs.get("value")),
            "branches": self._branches() if "action_probs" in outputs else [],
            "continuous": self._continuous() if "action_mean" in outputs else [],
        }

    def _branches(self) -> list[dict[str, Any]]:
        """Returns each discrete branch's probabilities, and the index of its choice."""
        space = self._spec.action_space
        choices = [
            np.ravel(self._outputs[name]) - spaces.choices(leaf)[1]
            for name, leaf in spaces.leaves(space, "action").items()
            if not isinstance(leaf, Box)
        ]
        branch_probs = np.split(self._outputs["action_probs"], np.cumsum(spaces.branches(space))[:-1])
        pairs = zip(branch_probs[:MAX_SHOWN], np.concatenate(choices).tolist(), strict=False)
        return [{"probs": _rounded(probs), "chosen": choice} for probs, choice in pairs]

    def _continuous(self) -> list[dict[str, Any]]:
        """Returns each continuous action's value, bounds and distribution."""
        leaves = spaces.leaves(self._spec.action_space, "action")
        boxes = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Box)}
        columns = {
            "taken": np.concatenate([np.ravel(self._outputs[name]) for name in boxes]),
            "low": np.concatenate([box.low.ravel() for box in boxes.values()]),
            "high": np.concatenate([box.high.ravel() for box in boxes.values()]),
            "mean": self._outputs["action_mean"],
            "std": self._outputs["action_std"],
        }
        shown = range(min(len(columns["taken"]), MAX_SHOWN))
        return [{key: _rounded(column[i]) for key, column in columns.items()} for i in shown]

    def scene(self) -> dict[str, Any]:
        """Returns the env's own picture, or else traces of its observations."""
        if self._renders:
            try:
                render_image(self.env).save(file := io.BytesIO(), "JPEG", quality=88, subsampling=0)
                return {"picture": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"}
            except UsageError as error:
                self._renders, self._render_error = False, str(error)
        leaves = spaces.leaves(self._spec.observation_space, "obs")
        names = [
            f"{name}[{i}]" if leaf.shape else name
            for name, leaf in leaves.items()
            for i in range(min(int(np.prod(leaf.shape or ())), MAX_SHOWN))
        ]
        traces = dict(zip(names, _rounded(np.array(self._trace).T), strict=False))
        return {"traces": traces, "trace_steps": TRACE_STEPS, "note": self._render_error}


def _rounded(value: Any) -> Any:
    """Returns numbers with few digits, and as strict JSON: None where they are not finite."""
    if np.ndim(value):
        return [_rounded(x) for x in value]
    return None if value is None or not np.isfinite(value) else float(f"{value:.6g}")
