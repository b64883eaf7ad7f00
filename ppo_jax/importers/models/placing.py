"""Finds the settings under which our networks compute what a model does, and fills in their weights."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from gymnasium.spaces import Box

from ppo_jax import spaces
from ppo_jax.config.schema import NetworkConfig
from ppo_jax.errors import UsageError
from ppo_jax.importers.models.networks import Linear, Model, NatureCnn, Network, Scaling, Unrepresentable
from ppo_jax.policy import normalizer, stages, wiring
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.parts import observation_parts
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.preprocessing import find_images
from ppo_jax.policy.recurrent import FORGET_BIAS
from ppo_jax.policy.wiring import Label, Layer, Seen, Wiring
from ppo_jax.training.growth.weights import Flat, in_float32, random_params

NEW_CRITIC = "To import the actor alone, add --new-critic"


def network_settings(model: Model, space: spaces.Space) -> dict[str, Any]:
    """Returns the settings of `network`, and `ppo.normalize_obs`, that the model's shapes call for."""
    actor, critic, leaves = model.actor, model.critic, spaces.leaves(space, "obs")
    critic_only = [name for name in leaves if name not in actor.inputs]
    network: dict[str, Any] = {
        "hidden": _widths(actor),
        "shared": bool(critic and not critic_only and _have_one_body(actor, critic)),
        "critic_only": [_key(name) for name in critic_only],
        "entities": [],
        "goal": [],
        **_image_settings(actor.cnns, leaves),
    }
    if critic and _widths(critic) != _widths(actor):
        network["critic_hidden"] = _widths(critic)
    if actor.lstm:
        network["memory"] = {"cell": "lstm", "size": _memory_size(actor), "position": "first"}
    if critic and critic.lstm and critic_only:
        raise Unrepresentable(
            f"its critic has a memory of {', '.join(critic_only)}, which the actor does not see, and here "
            f"such a critic reads the actor's memory. {NEW_CRITIC}"
        )
    if critic and _memory_size(critic) not in (0, _memory_size(actor)):
        raise Unrepresentable(f"its critic's memory has another size than its actor's. {NEW_CRITIC}")
    scalings = _normalizers(model)
    others = [name for name, leaf in leaves.items() if isinstance(leaf, Box) and name not in scalings]
    if scalings:
        network["obs_normalization"] = {_key(name): False for name in others}
    return {"network": network, "ppo": {"normalize_obs": bool(scalings)}}


def _key(leaf: str) -> str:
    return leaf.removeprefix("obs.")


def _widths(network: Network) -> list[int]:
    return [len(layer.bias) for layer in network.hidden]


def _memory_size(network: Network) -> int:
    return network.lstm.from_hidden.shape[1] if network.lstm else 0


def _have_one_body(actor: Network, critic: Network) -> bool:
    """Whether they share layers, with nothing of their own but the heads."""
    ours, theirs = (jax.tree.leaves((x.cnns, x.lstm, x.hidden)) for x in (actor, critic))
    is_same = len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
    return bool(ours) and is_same and actor.inputs == critic.inputs


def _normalizers(model: Model) -> dict[str, Scaling]:
    """Returns ours by leaf: the actor's for what it sees. The critic's first layer makes up for the rest."""
    of_critic = model.critic.scalings if model.critic else {}
    scalings = {
        name: x for name, x in of_critic.items() if name not in model.actor.inputs
    } | model.actor.scalings
    return {name: x for name, x in scalings.items() if x.samples is not None}


def _image_settings(cnns: Mapping[str, NatureCnn], leaves: dict[str, spaces.Leaf]) -> dict[str, Any]:
    """Returns settings that read just the model's images as images, with its channels."""
    if not cnns:
        return {"cnn": "none"}
    widths = {len(cnn.dense.bias) for cnn in cnns.values()}
    channels = {name: cnn.convolutions[0].weight.shape[1] for name, cnn in cnns.items()}
    for cnn, order in itertools.product(("nature", "auto"), ("auto", "first", "last")):
        settings: dict[str, Any] = {"cnn": cnn, "channels": order, "cnn_width": max(widths)}
        try:
            images = find_images(leaves, NetworkConfig(**settings))
        except UsageError:
            continue
        if len(widths) == 1 and {name: math.prod(x.per_channel) for name, x in images.items()} == channels:
            return settings
    raise Unrepresentable(f"it reads {', '.join(cnns)} as images, and no network.cnn takes just those")


def weights_for(model: Model, seed: int, policy: Policy) -> Weights:
    """Returns the model's weights in a policy that has its `network_settings`."""
    shapes = policy.weight_shapes()
    params, moments = random_params(shapes, np.random.default_rng(seed)), {}
    for name, (mean, std, count) in _normalizers(model).items():
        shape = shapes.obs_moments[name].mean.shape
        own_mean, own_std = (np.broadcast_to(x, math.prod(shape)).reshape(shape) for x in (mean, std))
        moments[name] = Moments(*in_float32((count, own_mean, np.square(own_std))))
    *returns, critic_unit = model.returns or (0.0, 0.0, 0.0, 1.0)
    return_moments = Moments(*in_float32(returns))

    actions, head = policy.actions, model.actor.head
    if actions.size:
        unit = 1.0 if policy.config.squash else actions.unit
        centre = 0.0 if policy.config.squash else actions.centre
        head = Linear((head.weight.T / unit).T, (head.bias - centre) / unit)
        is_given = model.log_std is not None
        params["log_std",][:] = model.log_std - np.log(unit) if is_given else policy.config.log_std_init
    _Placer(policy, "actor", model.actor, params, moments).place("the action", head)
    if critic := model.critic:
        factor = critic_unit / float(normalizer.reward_scale(return_moments))
        head = Linear(critic.head.weight * factor, critic.head.bias * factor)
        _Placer(policy, "critic", critic, params, moments).place("the value", head)
    return Weights(in_float32(unflatten_dict(params)), moments, return_moments)


class _Placer:
    """Writes one network's weights into `params`. Whatever else its layers read gets weights of 0."""

    def __init__(
        self, policy: Policy, role: str, network: Network, params: Flat, moments: Mapping[str, Moments]
    ) -> None:
        self._policy, self._network, self._params, self._moments = policy, network, params, moments
        self._role, self._wiring = role, Wiring(policy, role)
        self._parts = observation_parts(policy.featurize)

    def place(self, head_name: str, head: Linear) -> None:
        network, layers = self._network, self._wiring.layers
        below, factor, shift = self._inputs()
        above = {wiring.dense_name(i): x for i, x in enumerate(network.hidden)} | {head_name: head}
        if network.lstm:
            weight, bias = network.lstm.from_input
            is_forget_gate = np.arange(len(bias)) // _memory_size(network) == 1
            above = {wiring.MEMORY: Linear(weight, bias - FORGET_BIAS * is_forget_gate)} | above
            self._params[(*layers[wiring.RECURRENCE].path, "kernel")] = network.lstm.from_hidden.T
        for i, (name, layer) in enumerate(above.items()):
            if layer.weight.shape != (len(layers[name].columns), len(below)):
                raise UsageError(
                    f"The {self._role} maps {layer.weight.shape[1]:,} values to {len(layer.weight):,} for "
                    f"{name}, where this env needs {len(below):,} to {len(layers[name].columns):,}. Check "
                    "--env."
                )
            if i == 0:
                layer = Linear(layer.weight * factor, layer.weight @ shift + layer.bias)
            self._set(layers[name], below, layer)
            below = [x for x in layers[name].columns if isinstance(x, wiring.Unit) and not x.group]

    def _set(self, layer: Layer, rows: Sequence[Label], values: Linear) -> None:
        row_of, kernel = {x: i for i, x in enumerate(layer.rows)}, self._params[(*layer.path, "kernel")]
        kernel[:] = 0
        kernel[[row_of[label] for label in rows]] = values.weight.T
        self._params[(*layer.path, "bias")] = values.bias

    def _inputs(self) -> tuple[list[Label], np.ndarray, np.ndarray]:
        """Returns our label of each of the network's inputs, which is `factor * ours + shift`."""
        labels, factors, shifts = list[Label](), [], []
        for name in self._network.inputs:
            mean, std, _ = self._network.scalings.get(name, Scaling())
            if cnn := self._network.cnns.get(name):
                divisor = 255 if name in self._policy.featurize.uint8_images else 1
                self._place_cnn(name, cnn, divisor / float(std))
                own = wiring.units(wiring.encoder_name(name), len(cnn.dense.bias))
                factor, shift = np.ones(len(own)), np.zeros(len(own))
            else:
                elements, our_mean, our_std = self._parts[name].elements(), np.zeros(1), np.ones(1)
                if moments := self._moments.get(name):  # which are rounded to float32, and have a floor
                    our_mean, our_std = (
                        np.array(x, float).ravel() for x in (moments.mean, normalizer.std(moments))
                    )
                order = self._network.orders.get(name, np.arange(len(elements)))
                own = [Seen(elements[i]) for i in order]
                factor, shift = (
                    np.broadcast_to(x / std, len(own))[order] for x in (our_std, our_mean - mean)
                )
            labels += own
            factors.append(factor)
            shifts.append(shift)
        return labels, np.concatenate(factors), np.concatenate(shifts)

    def _place_cnn(self, leaf: str, cnn: NatureCnn, factor: float) -> None:
        body = self._wiring.body
        stage = next(x for x in body.inputs if isinstance(x, stages.ImageEncoder) and x.leaf == leaf)
        sides = np.array(stage.shape[:2])
        kernels = [conv.weight.transpose(2, 3, 1, 0) for conv in cnn.convolutions]
        ours = [
            self._params.get((body.name, stage.name, f"conv_{i}", "kernel")) for i in range(len(stage.layers))
        ]
        if [x.shape for x in kernels] != [np.shape(x) for x in ours]:  # type: ignore[arg-type]
            raise Unrepresentable(f"its CNN for {leaf} is not the one that network.cnn gives that image")
        for i, (layer, conv) in enumerate(zip(stage.layers, cnn.convolutions, strict=True)):
            assert isinstance(layer, stages.Conv)
            self._params[body.name, stage.name, layer.name, "kernel"] = kernels[i] * (1 if i else factor)
            self._params[body.name, stage.name, layer.name, "bias"] = conv.bias
            sides = (sides - layer.window) // layer.stride + 1
        channels_first = cnn.dense.weight.reshape(stage.width, -1, *sides)
        self._params[body.name, stage.name, "dense", "kernel"] = channels_first.transpose(2, 3, 1, 0).reshape(
            -1, stage.width
        )
        self._params[body.name, stage.name, "dense", "bias"] = cnn.dense.bias
