"""This module chooses actions for however many agents of a batched env ask for one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ppo_jax.algo.learner import Learner
from ppo_jax.envs.batched.base import Arrays, Decisions
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.policy.distributions import Action
from ppo_jax.policy.policy import Weights
from ppo_jax.spaces import AGENT
from ppo_jax.training.programs.host_actor import ActFunction, HostActor, acting_device


class Choices(NamedTuple):
    """Choices are the policy's outputs for some decisions, `[agents, ...]`."""

    env_action: Arrays
    action: Action
    log_prob: np.ndarray
    memory: np.ndarray


class BatchedActor:
    """A BatchedActor runs one behavior's compiled policy step, `width` agents at a time."""

    def __init__(self, learner: Learner, weight_shapes: Weights, width: int) -> None:
        learners, shapes, spec = {AGENT: learner}, {AGENT: weight_shapes}, learner.policy.spec
        device = acting_device(learners, shapes, {AGENT: width})
        self._actor = HostActor(learners, shapes, StepLayouts(spec, width), BehaviorSplitter(spec), device)
        self._width, self._words = width, self._actor.inputs.zeros()
        self._inputs = self._actor.inputs.views(self._words)
        if "mask" in self._inputs:
            self._inputs["mask"][:] = True

    def compile_job(self, compile_lowered: Callable[[Any], Any]) -> Callable[[], None]:
        return self._actor.compile_job(compile_lowered)

    def bundle(self, weights: Weights) -> Any:
        """Returns the weights as `bind` takes them. It is traced."""
        return self._actor.bundle({AGENT: weights})

    def bind(self, bundle: Any) -> ActFunction:
        return self._actor.bind(bundle)

    def choose(
        self,
        act: ActFunction,
        decisions: Decisions,
        memory: np.ndarray,
        gumbel: np.ndarray,
        normal: np.ndarray,
    ) -> Choices:
        """Samples an action for each decision. The memory and the noise are `[decisions, ...]`."""
        arrays = decisions.obs | {
            f"{AGENT}/memory": memory,
            f"{AGENT}/gumbel": gumbel,
            f"{AGENT}/normal": normal,
        }
        if decisions.mask is not None:
            arrays["mask"] = decisions.mask
        parts = []
        for start in range(0, len(memory), self._width):
            count = min(self._width, len(memory) - start)
            for name, array in arrays.items():
                self._inputs[name][:count] = array[start : start + count]
            outputs = self._actor.outputs.views(act(self._words))
            parts.append({name: array[:count] for name, array in outputs.items()})
        joined = parts[0] if len(parts) == 1 else {x: np.concatenate([p[x] for p in parts]) for x in parts[0]}
        return Choices(
            {name: joined[name] for name in self._actor.layouts.action.fields},
            Action(joined[f"{AGENT}/discrete"], joined[f"{AGENT}/continuous"]),  # type: ignore[arg-type]
            joined[f"{AGENT}/log_prob"],
            joined[f"{AGENT}/memory"],
        )
