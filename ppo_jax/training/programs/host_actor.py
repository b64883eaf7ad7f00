"""This module holds the compiled policy step that runs between two steps of host envs.

Calling a compiled function costs more than a small network does, and more for each array that goes in
or out. So the step takes one array of words and the weights, and returns one array of words.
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
from ppo_jax.algo.trajectory import PolicyStep, act
from ppo_jax.backends.xla import XlaBackend
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.episode_rules import clears_memory
from ppo_jax.envs.host.buffers import Layout, Shapes, StepLayouts
from ppo_jax.envs.host.transitions import split_step
from ppo_jax.policy.distributions import Action, Noise
from ppo_jax.policy.policy import Policy, Weights

_SMALL_LEAF = 4096  # elements; a larger one costs more to slice out of a vector than to pass by itself
_CPU_PRODUCTS = 4_000_000  # in one step: about what a CPU does during a round trip to an accelerator

WeightBundle = tuple[jax.Array, ...]
ActFunction = Callable[[np.ndarray], np.ndarray]  # from the words of `inputs` to those of `outputs`


class HostActor:
    """A HostActor chooses the actions of all behaviors in a batch of host envs, with one compiled call.

    Args:
        weight_shapes: The abstract weights, by behavior.
        device: Where it acts. See `acting_device`.

    Attributes:
        inputs: The envs' report, and then each behavior's `memory` from the last step and its noise.
        outputs: The envs' actions, and then each behavior's new `memory` and the rest of its `PolicyStep`.
        memory_in, memory_out: The words of all memories in those two.
    """

    def __init__(
        self,
        learners: Mapping[str, Learner],
        weight_shapes: dict[str, Weights],
        layouts: StepLayouts,
        splitter: BehaviorSplitter,
        device: Any,
    ) -> None:
        self.layouts, self.splitter, self.device = layouts, splitter, device
        self._weight_shapes = weight_shapes
        self._policies = {name: learner.policy for name, learner in learners.items()}
        self._backends = {name: learner.backend for name, learner in learners.items()}
        self._acts_elsewhere = device != jax.local_devices()[0]
        if self._acts_elsewhere:  # where neither the learner's kernels nor its precision apply
            self._policies = {name: policy.in_float32() for name, policy in self._policies.items()}
            self._backends = {name: XlaBackend(policy) for name, policy in self._policies.items()}
        self._acting_shapes = jax.eval_shape(self._acting_weights, weight_shapes)
        self._compiled_act: Any = None

        def fields(key: str, shape: Callable[[Policy], tuple[int, ...]], dtype: Any = np.float32) -> Shapes:
            return {
                f"{name}/{key}": ((layouts.num_envs * splitter.agents[name], *shape(policy)), dtype)
                for name, policy in self._policies.items()
            }

        memories = {**fields("memory", lambda policy: (policy.memory_size,)), **self._more_memories()}
        self.inputs = Layout(
            {
                **layouts.report.shapes,
                **memories,
                **fields("gumbel", lambda policy: (sum(policy.actions.branches),)),
                **fields("normal", lambda policy: (policy.actions.size,)),
                **self._more_noise(),
            }
        )
        self.outputs = Layout(
            {
                **layouts.action.shapes,
                **memories,
                **fields("continuous", lambda policy: (policy.actions.size,)),
                **fields("discrete", lambda policy: (len(policy.actions.branches),), np.int32),
                **fields("log_prob", lambda policy: ()),
            }
        )
        memory_words = Layout(memories).size
        self.memory_in = slice(layouts.report.size, layouts.report.size + memory_words)
        self.memory_out = slice(layouts.action.size, layouts.action.size + memory_words)

    def _more_memories(self) -> Shapes:
        """Returns what else a subclass carries from one step's outputs to the next one's inputs."""
        return {}

    def _more_noise(self) -> Shapes:
        """Returns what other random numbers a subclass takes at each step."""
        return {}

    def compile_job(self, compile_lowered: Callable[[Any], Any]) -> Callable[[], None]:
        """Traces `act`, and returns the job that compiles it."""
        sharding = jax.sharding.SingleDeviceSharding(self.device)
        words = jax.ShapeDtypeStruct((self.inputs.size,), np.uint32)
        arguments = [words, *jax.eval_shape(self.bundle, self._weight_shapes)]
        lowered = jax.jit(self.act).lower(
            *(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in arguments)
        )

        def job() -> None:
            # Training's compiler options are for its own device.
            self._compiled_act = lowered.compile() if self._acts_elsewhere else compile_lowered(lowered)

        return job

    def bind(self, bundle: WeightBundle) -> ActFunction:
        """Returns the compiled `act` with these weights."""
        compiled_act = self._compiled_act
        if self._acts_elsewhere:
            bundle = jax.device_put(bundle, self.device)
        return lambda words: np.asarray(compiled_act(words, *bundle))

    # What follows is traced.

    def _acting_weights(self, weights: dict[str, Weights]) -> dict[str, Any]:
        return {name: backend.acting_weights(weights[name]) for name, backend in self._backends.items()}

    def bundle(self, weights: dict[str, Weights]) -> WeightBundle:
        """Returns the weights as few arrays: one vector of all small leaves, and then the large ones."""
        leaves = jax.tree.leaves(self._acting_weights(weights))
        small = ravel_pytree([x for x in leaves if x.size <= _SMALL_LEAF])[0]
        return small, *(x for x in leaves if x.size > _SMALL_LEAF)

    def _unbundle(self, small: jax.Array, *large: jax.Array) -> dict[str, Any]:
        leaves = jax.tree.leaves(self._acting_shapes)
        unravel = ravel_pytree([jnp.zeros_like(x) for x in leaves if x.size <= _SMALL_LEAF])[1]
        smalls, larges = iter(unravel(small)), iter(large)
        return jax.tree.map(lambda x: next(smalls if x.size <= _SMALL_LEAF else larges), self._acting_shapes)

    def act(self, words: jax.Array, *bundle: jax.Array) -> jax.Array:
        """Takes the words of `inputs`, and returns those of `outputs`."""
        inputs, weights = _unpack(self.inputs, words), self._unbundle(*bundle)
        obs = {name: inputs[name] for name in self.layouts.final.fields}
        # `obs` stands in for `final_obs`. They differ only after a reset, which clears memory either way.
        transitions, agents, noise = split_step(self.splitter, inputs, obs), {}, {}
        for name, transition in transitions.items():
            memory = jnp.where(clears_memory(transition)[:, None], 0.0, inputs[f"{name}/memory"])
            agents[name] = AgentState(transition.next, memory, None)  # type: ignore[arg-type]
            noise[name] = Noise(inputs[f"{name}/gumbel"], inputs[f"{name}/normal"])
        steps, outputs = self._choose(weights, agents, noise, inputs)
        for name, step in steps.items():
            arrays = {"memory": step.memory, "log_prob": step.log_prob, **step.action._asdict()}
            outputs |= {f"{name}/{key}": array for key, array in arrays.items()}
        actions = self.splitter.actions({name: step.env_action for name, step in steps.items()})
        return _pack(self.outputs, actions | outputs)

    def _choose(
        self,
        weights: Mapping[str, Any],
        agents: Mapping[str, AgentState],
        noise: Mapping[str, Noise],
        inputs: Mapping[str, jax.Array],
    ) -> tuple[dict[str, PolicyStep], dict[str, jax.Array]]:
        """Returns what each behavior does, and the values of `_more_memories`."""
        return {
            name: act(policy, self._backends[name], weights[name], agents[name], noise[name])
            for name, policy in self._policies.items()
        }, {}

    def policy_steps(self, outputs: Mapping[str, jax.Array]) -> dict[str, PolicyStep]:
        """Reads the arrays that `act` returned, without the actions as the env took them."""
        return {
            name: PolicyStep(
                action=Action(outputs[f"{name}/discrete"], outputs[f"{name}/continuous"]),
                log_prob=outputs[f"{name}/log_prob"],
                memory=outputs[f"{name}/memory"],
                env_action={},
            )
            for name in self._backends
        }


def acting_device(
    learners: Mapping[str, Learner], weight_shapes: Mapping[str, Weights], agents: Mapping[str, int]
) -> Any:
    """Returns where so many `agents` act. A small network acts on the CPU, even if it learns elsewhere."""
    products = sum(
        agents[name] * leaf.size
        for name, weights in weight_shapes.items()
        for leaf in jax.tree.leaves(weights.params)
    )
    has_images = any(learner.policy.featurize.images for learner in learners.values())
    return jax.local_devices(backend="cpu" if products <= _CPU_PRODUCTS and not has_images else None)[0]


def _unpack(layout: Layout, words: jax.Array) -> dict[str, jax.Array]:
    """Does in jax what `Layout.views` does, for one step."""
    arrays = {}
    for name, (span, shape, dtype) in layout.fields.items():
        flat = jax.lax.bitcast_convert_type(words[span], np.uint8 if dtype.itemsize == 1 else dtype)
        arrays[name] = flat.ravel()[: math.prod(shape)].reshape(shape).astype(dtype)
    return arrays


def _pack(layout: Layout, arrays: Mapping[str, jax.Array]) -> jax.Array:
    """Undoes `_unpack`, for dtypes of four bytes."""
    parts = [arrays[name].astype(field.dtype).ravel() for name, field in layout.fields.items()]
    return jnp.concatenate([jax.lax.bitcast_convert_type(part, jnp.uint32) for part in parts])
