"""The policy's turn between two steps of host envs.

Calling a compiled function costs more than a small network does, and more for each array that goes in
or out. So a turn takes one array of words and the weights, and gives one array of words.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ppo_jax.algo.learner import Learner
from ppo_jax.algo.state import AgentState
from ppo_jax.algo.trajectory import PolicyStep, act, store_transition
from ppo_jax.backends.xla import XlaBackend
from ppo_jax.envs.behaviors import BehaviorSplitter, Observation, Transition
from ppo_jax.envs.host.buffers import Layout, StepLayouts
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.policy import Policy, Weights

_SMALL_LEAF = 4096  # elements; a larger one costs more to slice out of a vector than to pass by itself
_CPU_PRODUCTS = 4_000_000  # in a turn: about what a CPU does during a round trip to an accelerator


def unpack(layout: Layout, words: jax.Array) -> dict[str, jax.Array]:
    """`Layout.views` in jax, for one step."""
    arrays = {}
    for name, (span, shape, dtype) in layout.fields.items():
        flat = jax.lax.bitcast_convert_type(words[span], np.uint8 if dtype.itemsize == 1 else dtype)
        arrays[name] = flat.ravel()[: math.prod(shape)].reshape(shape).astype(dtype)
    return arrays


def _pack(layout: Layout, arrays: Mapping[str, jax.Array]) -> jax.Array:
    """For dtypes of four bytes."""
    parts = [arrays[name].astype(field.dtype).ravel() for name, field in layout.fields.items()]
    return jnp.concatenate([jax.lax.bitcast_convert_type(part, jnp.uint32) for part in parts])


class HostActor:
    """
    Attributes:
        inputs: The board's report, then the memories that the last turn gave, and this turn's noise.
        outputs: The board's actions, then the new memories, and the rest of each `PolicyStep`.
        memory_in, memory_out: The words of all memories.
        device: Where it acts.
    """

    def __init__(
        self,
        learners: Mapping[str, Learner],
        like: dict[str, Weights],
        layouts: StepLayouts,
        splitter: BehaviorSplitter,
    ) -> None:
        self._layouts, self._like, self.splitter = layouts, like, splitter
        self._backends = {name: learner.backend for name, learner in learners.items()}
        self._policies = policies = {name: learner.policy for name, learner in learners.items()}
        rows = {name: layouts.rows * agents for name, agents in splitter.agents.items()}
        self.device = acting_device(policies, like, rows)
        if self.device != jax.local_devices()[0]:
            self._backends = {
                name: XlaBackend(Policy(policy.spec, policy.config, learners[name].config.normalize_obs))
                for name, policy in policies.items()
            }
        self._acting_like = jax.eval_shape(self._acting_weights, like)

        def field(
            key: str, shape: Callable[[Policy], tuple[int, ...]], dtype: Any = np.float32
        ) -> dict[str, Any]:
            return {
                f"{name}/{key}": ((rows[name], *shape(policy)), dtype) for name, policy in policies.items()
            }

        memories = field("memory", lambda policy: (policy.memory_size,))
        self.inputs = Layout(
            layouts.report.shapes
            | memories
            | field("gumbel", lambda policy: (sum(policy.actions.branches),))
            | field("normal", lambda policy: (policy.actions.size,))
        )
        self.outputs = Layout(
            layouts.action.shapes
            | memories
            | field("continuous", lambda policy: (policy.actions.size,))
            | field("discrete", lambda policy: (len(policy.actions.branches),), np.int32)
            | field("log_prob", lambda policy: ())
        )
        self.memory_in, self.memory_out = (
            slice(before.size, before.size + Layout(memories).size)
            for before in (layouts.report, layouts.action)
        )

    def _acting_weights(self, weights: dict[str, Weights]) -> dict[str, Any]:
        return {name: backend.acting_weights(weights[name]) for name, backend in self._backends.items()}

    def bundled(self, weights: dict[str, Weights]) -> tuple[jax.Array, ...]:
        """The weights in few arrays, as `turn` takes them."""
        leaves = jax.tree.leaves(self._acting_weights(weights))
        small = ravel_pytree([x for x in leaves if x.size <= _SMALL_LEAF])[0]
        return small, *(x for x in leaves if x.size > _SMALL_LEAF)

    def _unbundled(self, small: jax.Array, *large: jax.Array) -> dict[str, Any]:
        leaves = jax.tree.leaves(self._acting_like)
        unravel = ravel_pytree([jnp.zeros_like(x) for x in leaves if x.size <= _SMALL_LEAF])[1]
        smalls, larges = iter(unravel(small)), iter(large)
        return jax.tree.map(lambda x: next(smalls if x.size <= _SMALL_LEAF else larges), self._acting_like)

    def turn(self, words: jax.Array, *bundle: jax.Array) -> jax.Array:
        given, weights, actions = unpack(self.inputs, words), self._unbundled(*bundle), {}
        rest: dict[str, jax.Array] = {}
        nothing: Any = None  # of the last step, only its memory and its outcome matter here
        for name, transition in self.transitions(given, given).items():
            last = PolicyStep(nothing, nothing, given[f"{name}/memory"], nothing)
            agents, _ = store_transition(AgentState(nothing, nothing, nothing), last, transition)
            noise = Noise(given[f"{name}/gumbel"], given[f"{name}/normal"])
            decision = act(self._policies[name], self._backends[name], weights[name], agents, noise)
            own = {"memory": decision.memory, "log_prob": decision.log_prob, **decision.action._asdict()}
            actions[name], rest = decision.env_action, rest | {f"{name}/{key}": x for key, x in own.items()}
        return _pack(self.outputs, self.splitter.actions(actions) | rest)

    def lower(self) -> Any:
        place = jax.sharding.SingleDeviceSharding(self.device)
        arguments = [
            jax.ShapeDtypeStruct((self.inputs.size,), np.uint32),
            *jax.eval_shape(self.bundled, self._like),
        ]
        return jax.jit(self.turn).lower(
            *(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in arguments)
        )

    def transitions(self, report: Mapping[str, Any], final: Mapping[str, Any]) -> dict[str, Transition]:
        """From the board's two layouts, in jax or numpy. Final observations count only if truncated."""
        obs, last = ({name: own[name] for name in self._layouts.final.fields} for own in (report, final))
        if self.splitter.agent_spec:  # whose joint observation holds the outcome of every step
            xp = np if isinstance(report["truncated"], np.ndarray) else jnp
            last = {name: xp.where(report["truncated"], last[name].T, obs[name].T).T for name in obs}
        outcome = report["reward"], report["terminated"], report["truncated"]
        return self.splitter.transitions(Transition(*outcome, {}, last, Observation(obs, report.get("mask"))))

    def decisions(self, words: jax.Array) -> dict[str, PolicyStep]:
        out = unpack(self.outputs, words)
        return {
            name: PolicyStep(
                Action(out[f"{name}/discrete"], out[f"{name}/continuous"]),
                out[f"{name}/log_prob"],
                out[f"{name}/memory"],
                {},
            )
            for name in self._backends
        }


def acting_device(
    policies: Mapping[str, Policy], like: Mapping[str, Weights], rows: Mapping[str, int]
) -> Any:
    """Beside an accelerator a small network acts on the CPU, and only learns on the accelerator."""
    products = sum(rows[name] * x.size for name in like for x in jax.tree.leaves(like[name].params))
    is_small = products <= _CPU_PRODUCTS and not any(policy.featurize.images for policy in policies.values())
    return jax.local_devices(backend="cpu" if is_small else None)[0]
