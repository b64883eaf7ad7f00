"""Makes the `godot` profile: the policy, with the inputs and outputs of Godot RL Agents."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.errors import UsageError
from ppo_jax.export.interface import Tensors
from ppo_jax.export.lowering.convert import NoiseSpec, lower
from ppo_jax.policy.policy import Policy, Weights

_LEAST_PROBABILITY = 1e-30  # so that a logit is finite
_DRAWN_LOGIT = 30.0  # beside zeros, so that a plugin which samples from the logits takes that choice too


class GodotModel:
    """Translates between the default profile's inputs and outputs and Godot's.

    Godot's one `output` holds a block for each action key: logits, or continuous actions. Unless all are
    continuous, each block of those is followed by as many values, which Godot skips. The largest logit of a
    block is positive, since many versions of the plugin search for it from 0. Creating it traces the policy.

    Args:
        outputs: The default profile's outputs, as a function of the weights, the inputs and the noise.
        noise: If given, the model samples, since the plugin takes the largest logit and the plain values. It
            then has `most_likely_output` too, which the plugin does not ask for, so that it can be verified.

    Attributes:
        sensors: For each of Godot's observation keys, the input of the default model that it stands for.
        template: The Godot model, ready to be written with any weights.
    """

    def __init__(
        self,
        policy: Policy,
        outputs: Callable[[Weights, Tensors, Tensors | None], Tensors],
        weights: Weights,
        noise: Mapping[str, NoiseSpec] = {},
    ) -> None:
        _check_policy(policy)
        self._actions = policy.actions.leaves
        self._is_padded = bool(policy.actions.branches)
        self.sensors = {name.removeprefix("obs."): name for name in policy.actor_inputs}
        unread = {name.removeprefix("obs."): name for name in policy.featurize.critic_only}
        shapes = {
            key: policy.featurize.leaves[name].shape or () for key, name in (self.sensors | unread).items()
        }

        def model(weights: Weights, inputs: Tensors, noise: Tensors) -> Tensors:
            obs = {name: inputs[key].reshape(-1, *shapes[key]) for key, name in self.sensors.items()}
            results = outputs(weights, obs, noise or None)
            return {
                "output": self._output(results, sampled=bool(noise)),
                "state_outs": inputs["state_ins"],
                **({"most_likely_output": self._output(results, sampled=False)} if noise else {}),
            }

        inputs = {
            key: jax.ShapeDtypeStruct((math.prod(shape),), jnp.float32) for key, shape in shapes.items()
        }
        inputs["state_ins"] = jax.ShapeDtypeStruct((), jnp.float32)
        # Newer plugins feed every key of the observation, and older ones only `obs`.
        self.template = lower(model, weights, inputs, noise, optional=unread)

    def _output(self, outputs: Tensors, sampled: bool) -> jax.Array:
        blocks, first = [], 0
        for name, leaf in self._actions.items():
            values = outputs[f"sampled_{name}" if sampled else name]
            values = values.reshape(values.shape[0], math.prod(leaf.shape or ()))
            if isinstance(leaf, Box):
                blocks += [values, 0 * values] if self._is_padded else [values]
            elif sampled:
                for i, (count, start) in enumerate(zip(*spaces.choices(leaf), strict=True)):
                    is_drawn = values[:, i, None] == np.arange(start, start + count, dtype=np.int32)
                    blocks.append(is_drawn.astype(jnp.float32) * _DRAWN_LOGIT)
            else:
                probs = outputs["action_probs"][:, first : first + int(spaces.choices(leaf)[0].sum())]
                # The largest of n probabilities is at least 1 / n, so its logit is at least 1.
                blocks.append(jnp.log(jnp.maximum(probs, _LEAST_PROBABILITY) * (math.e * probs.shape[1])))
                first += probs.shape[1]
        return jnp.concatenate(blocks, 1)

    def run(self, session: Callable[[Tensors], Tensors], inputs: Tensors) -> dict[str, np.ndarray]:
        """Runs a Godot model on the default profile's inputs, and reads its output as Godot does."""
        rows = len(next(iter(inputs.values())))
        feed = {key: inputs[name].reshape(rows, -1) for key, name in self.sensors.items()}
        results = session(feed | {"state_ins": np.ones(rows)})
        taken = self._read(results["output"])
        likeliest = self._read(results.get("most_likely_output", results["output"]))
        return likeliest | {f"sampled_{name}": taken[name] for name in self._actions}

    def _read(self, rest: np.ndarray) -> dict[str, np.ndarray]:
        rows, outputs, probs = len(rest), {}, []
        for name, leaf in self._actions.items():
            if isinstance(leaf, Box):
                size = math.prod(leaf.shape)
                chosen, rest = rest[:, :size].clip(-1, 1), rest[:, size * (1 + self._is_padded) :]
            else:
                counts, starts = spaces.choices(leaf)
                *branches, rest = np.split(rest, counts.cumsum(), 1)
                chosen = np.stack([logits.clip(0).argmax(1) for logits in branches], 1) + starts
                probs += [np.exp(logits) / np.exp(logits).sum(1, keepdims=True) for logits in branches]
            outputs[name] = chosen.reshape(rows, *(leaf.shape or ()))
        return outputs | ({"action_probs": np.concatenate(probs, 1)} if probs else {})


def _check_policy(policy: Policy) -> None:
    """Refuses a policy that Godot would run differently."""
    observed = [policy.featurize.leaves[name] for name in policy.actor_inputs]
    boxes = [x for x in policy.actions.leaves.values() if isinstance(x, Box)]
    lacks = {
        "memory, which network.memory and env.frame_stack need": policy.memory_size,
        "action masks": policy.spec.masked,
        "images": policy.featurize.images,
        "observations other than floats": any(spaces.dtype_of(leaf) != np.float32 for leaf in observed),
        "continuous actions beyond -1 to 1": any(
            (box.low < -1).any() or (box.high > 1).any() for box in boxes
        ),
    }
    if lacking := [feature for feature, is_needed in lacks.items() if is_needed]:
        raise UsageError(f"The models of Godot RL Agents have no {lacking[0]}. Use the default profile.")
