"""The policy's turn between two steps of host envs.

Calling a compiled function costs more than a small network does, and more for each array that goes in
or out. So a turn takes one array of words and the weights, and gives one array of words.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from ppo_jax.algo import rollout
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.rollout import Decision
from ppo_jax.algo.state import AgentState
from ppo_jax.envs.host.board import Layouts
from ppo_jax.envs.host.layout import Layout
from ppo_jax.envs.vector import Observation, Transition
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


class Actor:
    """
    Attributes:
        inputs: The board's report, then the memory that the last turn gave, and this turn's noise.
        outputs: The board's actions, then the rest of the `Decision`.
        device: Where it acts.
    """

    def __init__(self, backend: Backend, like: Weights, layouts: Layouts, normalize_obs: bool) -> None:
        policy, rows = backend.policy, layouts.rows
        self._layouts, self._like = layouts, like
        self.device = acting_device(policy, like, rows)
        if self.device != jax.local_devices()[0]:
            backend = Backend(Policy(policy.spec, policy.config, normalize_obs))
        self._backend = backend

        def floats(**widths: int) -> dict[str, Any]:
            return {name: ((rows, width), np.float32) for name, width in widths.items()}

        branches, size = policy.actions.branches, policy.actions.size
        self.inputs = Layout(
            layouts.report.shapes | floats(memory=policy.memory_size, gumbel=sum(branches), normal=size)
        )
        self.outputs = Layout(
            layouts.action.shapes
            | floats(memory=policy.memory_size, continuous=size)
            | {"discrete": ((rows, len(branches)), np.int32), "log_prob": ((rows,), np.float32)}
        )

    def bundled(self, weights: Weights) -> tuple[jax.Array, ...]:
        """The weights in few arrays, as `turn` takes them."""
        leaves = jax.tree.leaves(weights)
        small = ravel_pytree([x for x in leaves if x.size <= _SMALL_LEAF])[0]
        return small, *(x for x in leaves if x.size > _SMALL_LEAF)

    def _unbundled(self, small: jax.Array, *large: jax.Array) -> Weights:
        leaves = jax.tree.leaves(self._like)
        unravel = ravel_pytree([jnp.zeros_like(x) for x in leaves if x.size <= _SMALL_LEAF])[1]
        smalls, larges = iter(unravel(small)), iter(large)
        return jax.tree.map(lambda x: next(smalls if x.size <= _SMALL_LEAF else larges), self._like)

    def turn(self, words: jax.Array, *bundle: jax.Array) -> jax.Array:
        given = unpack(self.inputs, words)
        nothing: Any = None  # of the last step, only its memory and its outcome matter here
        last = Decision(nothing, nothing, given["memory"], nothing)
        agents, _ = rollout.record(AgentState(nothing, nothing, nothing), last, self.transition(given))
        noise = Noise(given["gumbel"], given["normal"])
        decision = rollout.act(self._backend, self._unbundled(*bundle), agents, noise)
        rest = {"memory": decision.memory, "log_prob": decision.log_prob, **decision.action._asdict()}
        return _pack(self.outputs, decision.env_action | rest)

    def lower(self) -> Any:
        place = jax.sharding.SingleDeviceSharding(self.device)
        arguments = [
            jax.ShapeDtypeStruct((self.inputs.size,), np.uint32),
            *jax.eval_shape(self.bundled, self._like),
        ]
        return jax.jit(self.turn).lower(
            *(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place) for x in arguments)
        )

    def seen(self, report: Mapping[str, Any]) -> Observation:
        return Observation({name: report[name] for name in self._layouts.final.fields}, report.get("mask"))

    def transition(self, report: Mapping[str, jax.Array]) -> Transition:
        """Without its final observations, which `record` does not read."""
        return Transition(
            report["reward"], report["terminated"], report["truncated"], {}, {}, self.seen(report)
        )

    def decision(self, words: jax.Array) -> Decision:
        out = unpack(self.outputs, words)
        return Decision(Action(out["discrete"], out["continuous"]), out["log_prob"], out["memory"], {})


def acting_device(policy: Policy, like: Weights, rows: int) -> Any:
    """Beside an accelerator a small network acts on the CPU, and only learns on the accelerator."""
    products = rows * sum(x.size for x in jax.tree.leaves(like.params))
    is_small = products <= _CPU_PRODUCTS and not policy.featurize.images
    return jax.local_devices(backend="cpu" if is_small else None)[0]
