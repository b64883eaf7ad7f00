"""Decides whether one policy can grow into another, and tells the user what is kept and what is new."""

import json
from collections.abc import Iterator, Mapping

import numpy as np

from ppo_jax.errors import UsageError
from ppo_jax.policy import stages
from ppo_jax.policy.parts import Part, observation_parts, plain_parts
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.wiring import action_elements
from ppo_jax.training.growth import matching
from ppo_jax.training.growth.matching import Match, NoPlace
from ppo_jax.training.growth.weights import Grown, grown

_DISTILL = "A policy that has less than the old one can learn from it, with distill.teacher."


def carried_over(
    old: Policy, weights: Weights, new: Policy, shapes: Weights, stated: Mapping[str, str], seed: int
) -> tuple[Grown, str]:
    """Returns the weights for `new`, which have `shapes`, and lines for the user if anything has changed.

    Args:
        stated: The setting `grow`.
    """
    was, now = _parts(old), _parts(new)
    matching.refuse_unknown(stated, was, "grow")
    for key, (before, after) in _settings(old, new).items():
        if before != after:
            allowed = "as many layers, each at least as wide" if key.endswith("hidden") else "the same"
            raise UsageError(
                f"{key} is {json.dumps(before)} in the checkpoint, and {json.dumps(after)} in this run. Give "
                f"{allowed}, or let the new network learn from the old one, with distill.teacher."
            )
    found: Match = {}
    try:
        for root in ("obs", "action"):
            olds, news = (
                {name: x for name, x in side.items() if name.startswith(root)} for side in (was, now)
            )
            found |= matching.match(olds, news, stated, "grow", optional=old.featurize.critic_only)
        _check_users_code(old, new, found)
        result = grown(old, weights, new, shapes, found, seed)
    except NoPlace as error:
        raise UsageError(f"{error} {_DISTILL}") from None
    kept = [f"{name} as {place}" if place != name else name for name, place in _places(was, now, found)]
    added = [*_new_values(now, found), *_new_layers(old, new)]
    remarks = list(_remarks(old, new, found, result))
    if not (added or remarks or any(before != after for before, after in found.items())):
        return result, ""
    lines = [f"kept  {'; '.join(kept)}; the actor, the critic and the normalizers"]
    lines += [f"new   {'; '.join(added)}: with no effect at first"] * bool(added)
    if any(name not in stated and part.size < now[name].size for name, part in was.items() if name in now):
        remarks.append("New values are taken to follow the old ones. If they do not, set grow.")
    return result, "\n".join(f"  {line}" for line in (*lines, *remarks))


def _parts(policy: Policy) -> dict[str, Part]:
    return observation_parts(policy.featurize) | plain_parts(policy.actions.leaves)


def _settings(old: Policy, new: Policy) -> dict[str, tuple[object, object]]:
    """Returns both values of each setting that no weights can make up for."""
    was, now = old.config, new.config
    keys = ["squash", *["obs_clip"] * bool(old.featurize.empty_moments())]
    keys += [] if now.module else ["activation", "layer_norm", *["shared"] * now.shared]
    pairs: dict[str, tuple[object, object]] = {
        f"network.{x}": (getattr(was, x), getattr(now, x)) for x in keys
    }
    if was.memory and now.memory:
        pairs["network.memory.cell"] = was.memory.cell, now.memory.cell
        pairs["network.memory.position"] = was.memory.position, now.memory.position
    elif was.memory:
        pairs["network.memory"] = was.memory.model_dump(), None
    for key, before, after in _widths(old, new):
        if len(before) != len(after) or np.greater(before, after).any():
            pairs[key] = before, after
    if new.frame_stack < old.frame_stack or old.featurize.entities or now.encoder or now.module:
        pairs["env.frame_stack"] = old.frame_stack, new.frame_stack
    return pairs


def _widths(old: Policy, new: Policy) -> Iterator[tuple[str, list[int], list[int]]]:
    was, now = old.config, new.config
    if not now.module:
        yield "network.hidden", was.hidden, now.hidden
        if was.critic_hidden is not None or now.critic_hidden is not None:
            yield "network.critic_hidden", stages.critic_hidden(was), stages.critic_hidden(now)


def _check_users_code(old: Policy, new: Policy, found: Match) -> None:
    """An encoder must get the observation that it had, and a module give the action that it gave, too."""
    roots = ("obs", "action") if new.config.module else ("obs",) if new.config.encoder else ()
    was, now = ([x for part in _parts(p).values() for x in part.elements()] for p in (old, new))
    moved = [found.get(x) for x in was if x.leaf.startswith(roots)]
    if moved != [x for x in now if x.leaf.startswith(roots)] or (
        new.config.module and not old.actions.has_units_of(new.actions)
    ):
        key, spaces = ("module", "spaces") if new.config.module else ("encoder", "observation space")
        raise UsageError(
            f"Your network.{key} cannot grow, and needs the {spaces} that it had. Let a new one learn from "
            "it, with distill.teacher."
        )


def _places(was: Mapping[str, Part], now: Mapping[str, Part], found: Match) -> Iterator[tuple[str, str]]:
    for name, part in was.items():
        if places := [found[x] for x in part.elements() if x in found]:
            yield name, matching.described(places, now)


def _new_values(now: Mapping[str, Part], found: Match) -> Iterator[str]:
    kept, kept_values = set(found.values()), {x[:2] for x in found.values()}
    for name, part in now.items():
        added = [x for x in part.elements() if x not in kept]
        if values := [x for x in added if x[:2] not in kept_values]:
            yield matching.described(values, now)
        if choices := [x for x in added if x[:2] in kept_values]:
            listed = f" ({', '.join(str(x.choice) for x in choices)})" * (
                part.size == 1 and len(choices) <= 8
            )
            yield f"{len(choices):,} choice{'s' * (len(choices) > 1)} of {name}{listed}"


def _new_layers(old: Policy, new: Policy) -> Iterator[str]:
    for key, before, after in _widths(old, new):
        if before != after:
            yield f"the units of {key}={after} beyond {before}"
    was, now = old.config, new.config
    if now.memory and not was.memory:
        yield "the memory"
    elif was.memory and now.memory and now.memory.size > was.memory.size:
        yield f"{now.memory.size - was.memory.size} units of the memory"
    if new.frame_stack > old.frame_stack:
        yield f"{new.frame_stack - old.frame_stack} earlier frames"
    if now.cnn_width != was.cnn_width:
        yield f"the units of network.cnn_width={now.cnn_width}"
    if len(new.featurize.goal) > len(old.featurize.goal):
        yield "the weights that network.goal chooses"
    if now.state_dependent_std and not was.state_dependent_std:
        yield "a spread that follows the state"
    for name in old.featurize.critic_only:
        if name in new.actor_inputs:
            yield f"{name} for the actor"


def _remarks(old: Policy, new: Policy, found: Match, result: Grown) -> Iterator[str]:
    if not result.is_critic_exact:
        yield "The critic has lost some of its inputs, and so learns its values anew."
    means = {x: i for i, x in enumerate(action_elements(new)[sum(new.actions.branches) :])}
    places = [means[found[x]] for x in action_elements(old)[sum(old.actions.branches) :]]
    if not np.array_equal(old.actions.bounds, new.actions.bounds[:, places]):
        yield "The action keeps its mean and its spread in the env's units, and is clipped to the new bounds."
