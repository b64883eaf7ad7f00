"""Holds the compiled policy step that runs between two steps of a host env.

Calling a compiled function costs more than a small network does, and more for each array that goes in
or out. So the step takes one array of words and the weights, and returns one array of words.
"""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.stages import Compiled, Lowered

from ppo_jax.algo import turns
from ppo_jax.algo.backend import Backend
from ppo_jax.algo.learner import Learner
from ppo_jax.envs.behaviors import Leaves, Observation
from ppo_jax.envs.host.base import DeviceArrays
from ppo_jax.envs.host.buffers import BufferLayout
from ppo_jax.envs.host.layout import Layout
from ppo_jax.policy.distributions import Noise
from ppo_jax.policy.policy import Weights
from ppo_jax.spaces import Arrays

_SMALL_LEAF = 4096  # elements; a larger one costs more to slice out of a vector than to pass by itself
_CPU_PRODUCTS = 4_000_000  # in one step: about what a CPU does during a round trip to an accelerator

WeightBundle = tuple[jax.Array, ...]
Act = Callable[[np.ndarray], np.ndarray]  # from the words of `inputs` to those of `outputs`


class HostActor:
    """Chooses one behavior's actions, for all slots of `layout` in one compiled call.

    A small network acts on the CPU, even if it learns elsewhere.

    Args:
        shared: If given, observations and actions pass through it, and stay on the device.

    Attributes:
        inputs: The env's report, and then the `memory` from the last step and the noise.
        outputs: The env's actions, and then the new `memory` and the action as it was sampled.
        seen: With `shared`, a copy of the observations of each call. The caller empties it.
    """

    def __init__(
        self,
        learner: Learner,
        weight_shapes: Weights,
        layout: BufferLayout,
        shared: DeviceArrays | None = None,
    ) -> None:
        self.layout, self.shared, self._weight_shapes = layout, shared, weight_shapes
        self.seen: list[Leaves] = []
        self._policy = policy = learner.policy
        self._backend = learner.backend
        products = layout.slots * sum(leaf.size for leaf in jax.tree.leaves(weight_shapes.params))
        is_small = products <= _CPU_PRODUCTS and not (policy.featurize.images or shared)
        self._device = jax.local_devices(backend="cpu" if is_small else None)[0]
        self._acts_elsewhere = self._device != jax.local_devices()[0]
        if self._acts_elsewhere:  # where neither the learner's kernels nor its precision apply
            self._policy = policy.in_float32()
            self._backend = Backend(self._policy)
        self._acting_shapes = jax.eval_shape(self._backend.acting_weights, weight_shapes)
        self._compiled: Compiled

        def field(*shape: int, dtype: type = np.float32) -> tuple[tuple[int, ...], type]:
            return (layout.slots, *shape), dtype

        actions, memory = policy.actions, {"memory": field(policy.memory_size)}
        report = {
            x: shape for x, shape in layout.report.shapes.items() if not (shared and x in layout.obs.fields)
        }
        noise = {"gumbel": field(sum(actions.branches)), "normal": field(actions.size)}
        sampled = {
            "continuous": field(actions.size),
            "discrete": field(len(actions.branches), dtype=np.int32),
        }
        self.inputs = Layout(report | memory | noise)
        self.outputs = Layout(layout.action.shapes | memory | sampled | {"log_prob": field()})
        self._chosen_words = self.inputs.zeros()
        self._chosen_inputs = self.inputs.views(self._chosen_words)
        for name in {"mask", "decides"} & self._chosen_inputs.keys():
            self._chosen_inputs[name][:] = True

    def compile_job(self, compile_lowered: Callable[[Lowered], Compiled]) -> Callable[[], None]:
        """Traces the step, and returns the job that compiles it."""
        sharding = jax.sharding.SingleDeviceSharding(self._device)
        words = jax.ShapeDtypeStruct((self.inputs.size,), np.uint32)
        arguments = [
            words,
            *([self.shared.obs] if self.shared else ()),
            *jax.eval_shape(self.bundle, self._weight_shapes),
        ]
        lowered = jax.jit(self._act_on_device if self.shared else self._act_on_words).lower(
            *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
        )

        def job() -> None:
            # Training's compiler options are for its own device.
            self._compiled = lowered.compile() if self._acts_elsewhere else compile_lowered(lowered)

        return job

    def bind(self, bundle: WeightBundle) -> Act:
        """Returns the compiled step with these weights."""
        compiled, shared = self._compiled, self.shared
        if self._acts_elsewhere:
            bundle = jax.device_put(bundle, self._device)
        if not shared:
            return lambda words: np.asarray(compiled(words, *bundle))

        def act(words: np.ndarray) -> np.ndarray:
            outputs, shared.actions, obs = compiled(words, shared.obs, *bundle)
            self.seen.append(obs)
            return np.asarray(outputs)  # which waits, so the env may now overwrite its observations

        return act

    def choose(self, act: Act, inputs: Mapping[str, np.ndarray]) -> Arrays:
        """Returns the `outputs` for any number of agents that decide, given some of their `inputs`."""
        count, width, parts = len(inputs["memory"]), self.layout.slots, []
        for start in range(0, count, width):
            rows = min(width, count - start)
            for name, array in inputs.items():
                self._chosen_inputs[name][:rows] = array[start : start + rows]
            parts.append({name: x[:rows] for name, x in self.outputs.views(act(self._chosen_words)).items()})
        return (
            parts[0]
            if len(parts) == 1
            else {name: np.concatenate([x[name] for x in parts]) for name in parts[0]}
        )

    def output_words_of(self, slots: np.ndarray) -> np.ndarray:
        """Returns which words of the outputs belong to some slots, bool `[words]`."""
        owned = np.zeros(self.outputs.size, bool)
        for field in self.outputs.fields.values():
            owned[field.words].reshape(self.layout.slots, -1)[slots] = True
        return owned

    # What follows is traced.

    def bundle(self, weights: Weights) -> WeightBundle:
        """Returns the weights as few arrays: one vector of all small leaves, and then the large ones."""
        leaves = jax.tree.leaves(self._backend.acting_weights(weights))
        small = ravel_pytree([x for x in leaves if x.size <= _SMALL_LEAF])[0]
        return small, *(x for x in leaves if x.size > _SMALL_LEAF)

    def _unbundle(self, small: jax.Array, *large: jax.Array) -> object:
        leaves = jax.tree.leaves(self._acting_shapes)
        unravel = ravel_pytree([jnp.zeros_like(x) for x in leaves if x.size <= _SMALL_LEAF])[1]
        smalls, larges = iter(unravel(small)), iter(large)
        return jax.tree.map(lambda x: next(smalls if x.size <= _SMALL_LEAF else larges), self._acting_shapes)

    def _act(self, inputs: Leaves, bundle: WeightBundle) -> Leaves:
        observation = Observation({name: inputs[name] for name in self.layout.obs.fields}, inputs.get("mask"))
        memory = jnp.where((inputs["terminated"] | inputs["truncated"])[:, None], 0.0, inputs["memory"])
        noise = Noise(inputs["gumbel"], inputs["normal"])
        action, log_prob, after = self._backend.act(self._unbundle(*bundle), observation, memory, noise)
        after = jnp.where(inputs["decides"][:, None], after, 0.0)  # so that an agent that joins has none
        memory = turns.keeping_memory(observation._replace(waits=inputs.get("waits")), memory, after)
        return {
            **self._policy.actions.to_env(action),
            **action._asdict(),
            "memory": memory,
            "log_prob": log_prob,
        }

    def _act_on_words(self, words: jax.Array, *bundle: jax.Array) -> jax.Array:
        return _pack(self.outputs, self._act(_unpack(self.inputs, words), bundle))

    def _act_on_device(
        self, words: jax.Array, obs: Leaves, *bundle: jax.Array
    ) -> tuple[jax.Array, Leaves, Leaves]:
        outputs = self._act(_unpack(self.inputs, words) | obs, bundle)
        actions = {name: outputs[name] for name in self.layout.action.fields}
        return _pack(self.outputs, outputs), actions, jax.tree.map(jnp.copy, obs)


def _unpack(layout: Layout, words: jax.Array) -> Leaves:
    """Does in jax what `Layout.views` does, for one step."""
    arrays = {}
    for name, (place, shape, dtype) in layout.fields.items():
        flat = jax.lax.bitcast_convert_type(words[place], np.uint8 if dtype.itemsize == 1 else dtype)
        arrays[name] = flat.ravel()[: math.prod(shape)].reshape(shape).astype(dtype)
    return arrays


def _pack(layout: Layout, arrays: Leaves) -> jax.Array:
    """Undoes `_unpack`, for dtypes of four bytes."""
    parts = [arrays[name].astype(field.dtype).ravel() for name, field in layout.fields.items()]
    return jnp.concatenate([jax.lax.bitcast_convert_type(part, jnp.uint32) for part in parts])
