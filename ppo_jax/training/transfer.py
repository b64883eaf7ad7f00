"""Takes a checkpoint's weights into a new run, so that they act there as they did, or else refuses them."""

from collections.abc import Mapping

import numpy as np
from gymnasium import Space

from ppo_jax import spaces
from ppo_jax.config.schema import Config
from ppo_jax.envs import simulators
from ppo_jax.errors import UsageError
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.preprocessing import Featurizer
from ppo_jax.run import checkpoints, directory
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.named_arrays import Mismatch
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training import parents


def initial_weights(
    init_checkpoint: Checkpoint | None, config: Config, exporters: Mapping[str, OnnxExporter]
) -> dict[str, Weights]:
    """Returns the weights of the behaviors that take them from a checkpoint.

    A behavior's own `init_from` wins over the run's. If that has a single behavior, its name may differ.
    """
    weights = {}
    for name, exporter in exporters.items():
        init_from = config.behavior(name).init_from
        if not (source := directory.find_checkpoint(init_from) if init_from else init_checkpoint):
            continue
        _require_same_images(source, config)
        specs = source.specs()
        stored_name = parents.stored_behavior(source, name) if init_from else name
        if stored_name not in specs:
            raise UsageError(f"{source.path} has no behavior {name}. It has: {', '.join(specs)}.")
        try:
            stored = exporter.weights(checkpoints.read(source), stored_name)
            weights[name] = converted(
                stored, specs[stored_name], source.config(), stored_name, exporter.policy
            )
        except Mismatch as mismatch:
            raise UsageError(
                f"{source.path} does not fit: {mismatch}. "
                "Give the same network and normalizer settings, and an env with the same spaces."
            ) from None
    return weights


def converted(weights: Weights, spec: BehaviorSpec, config: Config, behavior: str, policy: Policy) -> Weights:
    """Returns weights that act in `policy` as these, of the same shapes, did with `spec` and `config`.

    Raises `Mismatch` if there are none.
    """
    network, ppo = config.for_behavior(behavior)
    for key in ("activation", "squash"):
        _require_same(f"network.{key}", getattr(network, key), getattr(policy.config, key))
    _require_same_places(spec, policy.spec)
    featurize = Featurizer(spec.observation_space, network, ppo.normalize_obs)
    _require_same("the reading of images", _image_readings(featurize), _image_readings(policy.featurize))
    for key in ("entities", "goal"):
        _require_same(f"network.{key}", list(getattr(featurize, key)), list(getattr(policy.featurize, key)))
    if network.squash or network.module:  # no linear layer of ours gives the action
        _require_same_bounds(spec, policy.spec)
        return weights
    return _rescaled(weights, ActionLayout(spec.action_space), policy.actions)


def check_same_spaces(stored: Mapping[str, BehaviorSpec], specs: Mapping[str, BehaviorSpec]) -> None:
    """Raises `Mismatch` if a run's weights would mean something else in the spaces that it continues in."""
    for name in stored.keys() & specs.keys():
        _require_same_places(stored[name], specs[name])
        _require_same_bounds(stored[name], specs[name])


def _rescaled(weights: Weights, old: ActionLayout, new: ActionLayout) -> Weights:
    """Returns weights that give the same mean and standard deviation in the env's units, with new bounds."""
    if np.array_equal([old.centre, old.scale], [new.centre, new.scale]):
        return weights
    unit, logits = np.where(new.scale > 0, new.scale, 1), (sum(new.branches), 0)
    ratio, shift = old.scale / unit, (old.centre - new.centre) / unit
    factor, head = np.pad(ratio, logits, constant_values=1), weights.params["actor_head"]
    rescaled = {
        "actor_head": {
            "kernel": head["kernel"] * factor,
            "bias": head["bias"] * factor + np.pad(shift, logits),
        },
        "log_std": weights.params["log_std"] + np.log(np.where(ratio > 0, ratio, 1)),
    }
    return weights._replace(params=weights.params | rescaled)


def _require_same_images(source: Checkpoint, config: Config) -> None:
    """Raises if a game's images reach this run in another order than they reached the checkpoint's."""
    was, now = (bool(x.env.kwargs.get("raw_images")) for x in (source.config(), config))
    if was != now and simulators.is_game(config.env.id):
        raise UsageError(
            f"{source.path} learned from other images than this run would see, since ppo_jax 0.1.0 read "
            f"some scrambled. Set env.kwargs.raw_images={str(was).lower()}, or train without its weights."
        )


def _require_same_places(old: BehaviorSpec, new: BehaviorSpec) -> None:
    """Raises unless each input and output of the networks stands for the same leaf and the same choice."""
    for kind, was, now in (
        ("observation", old.observation_space, new.observation_space),
        ("action", old.action_space, new.action_space),
    ):
        if spaces.choice_ranges(was) != spaces.choice_ranges(now):
            raise _other_space(kind, was, now)
        old_names, new_names = (list(spaces.leaves(space, kind)) for space in (was, now))
        _require_same(
            f"the order of the {kind}'s parts",
            [name for name in old_names if name in new_names],
            [name for name in new_names if name in old_names],
        )


def _require_same_bounds(old: BehaviorSpec, new: BehaviorSpec) -> None:
    was, now = ActionLayout(old.action_space), ActionLayout(new.action_space)
    if not np.array_equal([was.centre, was.scale], [now.centre, now.scale]):
        raise _other_space("action", old.action_space, new.action_space)


def _image_readings(featurize: Featurizer) -> list[str]:
    return [
        f"{'bytes' if name in featurize.uint8_images else 'floats'} with rows on axis {image.height_axis}"
        for name, image in featurize.images.items()
    ]


def _other_space(kind: str, old: Space, new: Space) -> Mismatch:
    return Mismatch(f"the {kind} space is {old!s:.300} in the checkpoint, and {new!s:.300} in this run")


def _require_same(what: str, old: object, new: object) -> None:
    if old != new:
        raise Mismatch(f"{what} is {old} in the checkpoint, and {new} in this run")
