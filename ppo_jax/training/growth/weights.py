"""Moves a policy's weights into a larger network, in which whatever is new has no effect at first."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ppo_jax.algo.warm_up import Growth
from ppo_jax.errors import UsageError
from ppo_jax.policy import stages, wiring
from ppo_jax.policy.normalizer import Moments
from ppo_jax.policy.parts import Element, observation_parts
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.wiring import Layer, Unit, Wiring
from ppo_jax.training.growth.matching import Match, NoPlace

# How far the logit of all new choices together is below the mean of the old ones: at first, and once lifted.
_OUT_OF_REACH, _EXPLORED = 14.0, 2.0

Flat = dict[tuple[str, ...], np.ndarray]  # parameters by their path


class Grown(NamedTuple):
    weights: Weights
    growth: Growth
    is_critic_exact: bool  # or else it has lost some of what it read


def grown(old: Policy, weights: Weights, new: Policy, shapes: Weights, found: Match, seed: int) -> Grown:
    """Returns weights of `new`, which have `shapes`, that act as `old` does with `weights`.

    A new unit has random weights from its inputs, so that it can learn, and zeros to the old units above it.

    Args:
        found: The places of the old observation and action in the new ones.
    """
    source = {path: np.asarray(x) for path, x in flatten_dict(weights.params).items()}
    random = np.random.default_rng(seed)
    params = random_params(shapes, random)
    lift, is_critic_exact = np.zeros(new.actions.head_size), True
    if new.config.module:
        _copy_code_of_user(source, (), params, ())
    else:
        for role in ("actor", "critic"):
            was, now = Wiring(old, role, found), Wiring(new, role)
            _copy_encoders(was, source, now, params, found)
            is_exact = [
                _move_layer(name, layer, source, now.layers.get(name), params)
                for name, layer in was.layers.items()
            ]
            if role == "actor" and not all(is_exact):
                lost = list(was.layers)[is_exact.index(False)]
                raise NoPlace(
                    f"The actor has lost {lost}, or some of what that reads. See network.critic_only, "
                    "network.goal and network.state_dependent_std."
                )
            is_critic_exact &= all(is_exact)
            if new.config.layer_norm:
                _keep_layer_norms(was, source, now, params, random)
        lift = _fit_actions(old, source, new, params, found)
    moments, counts = _moved_moments(old, weights.obs_moments, new, shapes.obs_moments, found)
    moved = Weights(unflatten_dict(params), moments, weights.return_moments)
    growth = Growth(in_float32(counts), in_float32(lift))
    return Grown(in_float32(moved), growth, is_critic_exact)


def in_float32(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, np.float32), tree)


def random_params(shapes: Weights, random: np.random.Generator) -> Flat:
    """Returns the parameters of new layers, whose heads give 0. Unlike flax's own, they need no compile."""

    def initial(path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        if path[-1] == "kernel" and not path[0].endswith("_head"):
            return random.standard_normal(shape) / math.sqrt(max(math.prod(shape[:-1]), 1))
        return np.full(shape, float(path[-1] == "scale"))

    return {path: initial(path, x.shape) for path, x in flatten_dict(shapes.params).items()}


def _under(params: Flat, prefix: tuple[str, ...]) -> Flat:
    return {path[len(prefix) :]: x for path, x in params.items() if path[: len(prefix)] == prefix}


def _copy_code_of_user(source: Flat, was: tuple[str, ...], params: Flat, now: tuple[str, ...]) -> None:
    old, new = _under(source, was), _under(params, now)
    for path in sorted({*old, *new}):
        before, after = (list(x[path].shape) if path in x else "absent" for x in (old, new))
        if before != after:
            raise UsageError(
                f"{'.'.join((*now, *path))} was {before}, and is now {after}. Your own flax code cannot grow."
            )
        params[(*now, *path)] = old[path]


def _copy_encoders(was: Wiring, source: Flat, now: Wiring, params: Flat, found: Match) -> None:
    """Copies all of an encoder's parameters that still fit. The layers at its ends are moved afterwards."""
    leaves = {old.leaf: new.leaf for old, new in found.items()}
    encoders = stages.ImageEncoder | stages.EntityEncoder
    by_leaf = {x.leaf: x for x in now.body.inputs if isinstance(x, encoders)}
    for old in was.body.inputs:
        if isinstance(old, stages.UserEncoder):
            _copy_code_of_user(source, (was.body.name, "encoder"), params, (now.body.name, "encoder"))
        elif isinstance(old, encoders) and (new := by_leaf.get(leaves.get(old.leaf, ""))):
            if getattr(old, "layers", None) != getattr(new, "layers", None):
                raise UsageError(f"network.cnn gives {new.leaf} other layers than it had.")
            for path, x in _under(source, (was.body.name, old.name)).items():
                if params[place := (now.body.name, new.name, *path)].shape == x.shape:
                    params[place] = x.copy()


def _move_layer(name: str, old: Layer, source: Flat, new: Layer | None, params: Flat) -> bool:
    """Gives a layer's old units their weights, and zeros from new inputs. Returns whether none was lost."""
    if not new:
        return False
    column_of, row_of = ({label: i for i, label in enumerate(x)} for x in (new.columns, new.rows))
    before, after = (sum(isinstance(x, Unit) and not x.group for x in side.columns) for side in (old, new))
    if after < before:
        raise NoPlace(f"{name[0].upper()}{name[1:]} had {before} units, and now has only {after}.")
    kept_columns = [i for i, label in enumerate(old.columns) if label in column_of]
    columns = [column_of[old.columns[i]] for i in kept_columns]
    had = set(old.columns)
    is_old = [(x._replace(group=0) if isinstance(x, Unit) else x) in had for x in new.columns]
    kept_rows = [i for i, label in enumerate(old.rows) if label in row_of]
    if (bias := params.get((*new.path, "bias"))) is not None:
        bias[columns] = source[(*old.path, "bias")][kept_columns]
    if (kernel := params.get((*new.path, "kernel"))) is not None:
        kernel[..., is_old] = 0
        if (stored := source.get((*old.path, "kernel"))) is not None and not old.rows:
            kernel[:, columns] = stored[:, kept_columns]  # a layer inside an encoder keeps its rows
        elif stored is not None:
            rows = np.array([row_of[old.rows[i]] for i in kept_rows], int)
            kernel[..., rows[:, None], columns] = stored[..., kept_rows, :][..., kept_columns]
    return len(kept_rows) == len(old.rows) and len(kept_columns) == len(old.columns)


def _keep_layer_norms(
    was: Wiring, source: Flat, now: Wiring, params: Flat, random: np.random.Generator
) -> None:
    """A new unit must leave the layer's mean and variance as they were.

    So it starts at the mean of the old ones, which are spread out to make up for it. Only its norm's bias
    tells it from other new units.
    """
    for i, (old, new) in enumerate(zip(was.body.hidden, now.body.hidden, strict=True)):
        spread, path = math.sqrt(new / old), now.layers[wiring.dense_name(i)].path
        for x in _under(params, path).values():
            by_group = x.reshape(*x.shape[:-1], -1, new)
            by_group[..., :old] *= spread
            by_group[..., old:] = by_group[..., :old].mean(-1, keepdims=True)
        before, after = (was.body.name, f"norm_{i}"), (now.body.name, f"norm_{i}")
        params[(*after, "scale")][:old] = source[(*before, "scale")] / spread
        params[(*after, "bias")] = np.append(source[(*before, "bias")], random.normal(0, 0.5, new - old))


def _fit_actions(old: Policy, source: Flat, new: Policy, params: Flat, found: Match) -> np.ndarray:
    """Sets the outputs of new actions, and rescales old ones to their bounds. Returns `Growth.lift`."""
    was, now, elements = old.actions, new.actions, wiring.action_elements(new)
    kernel, bias, logits = params["actor_head", "kernel"], params["actor_head", "bias"], sum(now.branches)
    column_of = {element: i for i, element in enumerate(elements)}
    kept = [column_of[found[element]] for element in wiring.action_elements(old)]
    is_old = np.isin(np.arange(len(elements)), kept)
    # A new action is 0 to the env, or as near to that as it can be.
    idle = now.from_env({name: np.zeros((1, *(x.shape or ())), int) for name, x in now.leaves.items()})

    lift = np.zeros(len(elements))
    for branch, (first, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(now.branches)])):
        columns, is_usual = np.arange(first, end), is_old[first:end].copy()
        if not is_usual.any():
            is_usual[np.clip(idle.discrete[0, branch], 0, len(columns) - 1)] = True
        if len(added := columns[~is_usual]):
            kernel[:, added] = kernel[:, columns[is_usual]].mean(1, keepdims=True)
            bias[added] = bias[columns[is_usual]].mean() - _OUT_OF_REACH - math.log(len(added))
            lift[added] = _OUT_OF_REACH - _EXPLORED

    means = np.array(kept[sum(was.branches) :], int)
    places = means - logits
    if new.config.squash and not np.array_equal(
        [was.centre, was.scale], [now.centre[places], now.scale[places]]
    ):
        raise UsageError(
            "The action's bounds have changed, and under network.squash no weights make up for that."
        )
    unit = now.unit[places]
    ratio, shift = was.scale / unit, (was.centre - now.centre[places]) / unit
    old_bias, old_log_std = bias[means], source["log_std",]
    kernel[:, means] *= ratio
    bias[logits:] = idle.continuous[0]
    bias[means] = old_bias * ratio + shift
    params["log_std",][:] = old_log_std.mean() if was.size else new.config.log_std_init
    params["log_std",][places] = old_log_std + np.log(np.where(ratio > 0, ratio, 1))
    return lift


def _moved_moments(
    old: Policy, moments: Mapping[str, Moments], new: Policy, shapes: Mapping[str, Moments], found: Match
) -> tuple[dict[str, Moments], dict[str, np.ndarray]]:
    """Returns the new normalizer, and the count of each of its means."""
    was, now = observation_parts(old.featurize), observation_parts(new.featurize)
    tables = {name: np.zeros((3, math.prod(x.mean.shape))) for name, x in shapes.items()}  # as `Moments`
    is_set = {name: np.zeros(table.shape[1], bool) for name, table in tables.items()}
    targets = {name: now[name].statistic_of_each_value(x.mean.shape) for name, x in shapes.items()}
    for name, part in was.items():
        places = [found[x] for x in part.elements() if x in found]
        if any((x.leaf in shapes) != (name in moments) for x in places):
            raise _other_normalization(places[0])
        if name not in moments or not places:
            continue
        count, mean, var = moments[name]
        values = np.stack([np.full(mean.size, count), np.ravel(mean), np.ravel(var)])
        for own, place in zip(part.statistic_of_each_value(mean.shape), places, strict=True):
            table, target = tables[place.leaf], targets[place.leaf][place.place]
            if is_set[place.leaf][target] and (table[:, target] != values[:, own]).any():
                raise _other_normalization(place)
            table[:, target], is_set[place.leaf][target] = values[:, own], True
    shaped = {name: table.reshape(3, *shapes[name].mean.shape) for name, table in tables.items()}
    moved = {name: Moments(count.max(initial=0), mean, var) for name, (count, mean, var) in shaped.items()}
    return moved, {name: table[0] for name, table in shaped.items()}


def _other_normalization(element: Element) -> UsageError:
    return UsageError(
        f"{element.leaf} is not normalized as it was. Keep ppo.normalize_obs and network.obs_normalization "
        "as they were."
    )
