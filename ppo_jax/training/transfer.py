"""Takes a checkpoint's weights into a new run, so that they act there as they did, or else refuses them."""

from collections.abc import Mapping
from typing import NamedTuple

from gymnasium import Space

from ppo_jax import spaces
from ppo_jax.algo.warm_up import Growth
from ppo_jax.config.schema import Config
from ppo_jax.envs import simulators
from ppo_jax.errors import UsageError
from ppo_jax.export.exporter import OnnxExporter
from ppo_jax.policy.actions import ActionLayout
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.run import checkpoints, directory, named_arrays
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.named_arrays import Mismatch
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training import parents
from ppo_jax.training.growth.policies import carried_over
from ppo_jax.training.plan import RunPlan


class FirstWeights(NamedTuple):
    """By behavior, what a new run starts with in place of random weights, and notes on that for the user."""

    weights: dict[str, Weights] = {}
    growth: dict[str, Growth] = {}
    notes: list[str] = []


def first_weights(plan: RunPlan, config: Config, exporters: Mapping[str, OnnxExporter]) -> FirstWeights:
    """Returns the weights of the behaviors that take them from a checkpoint, or that are imported.

    A behavior's own `init_from` wins over the run's. If that has a single behavior, its name may differ.
    """
    first = FirstWeights({}, {}, [])
    for name, exporter in exporters.items():
        policy, init_from, stated = exporter.policy, config.behavior(name).init_from, config.grow_for(name)
        if plan.request and plan.request.weights:
            first.weights[name] = weights = plan.request.weights(policy)
            first.growth[name] = Growth.none(policy, weights)
        elif source := directory.find_checkpoint(init_from) if init_from else plan.init_checkpoint:
            _require_same_images(source, config)
            stored_name = parents.stored_behavior(source, name) if init_from else name
            try:
                old, weights = _stored_policy(source, stored_name, policy)
                new, note = carried_over(old, weights, policy, exporter.weight_shapes, stated, config.seed)
            except UsageError as error:
                whose = f" for {name}" * (len(exporters) > 1)
                raise UsageError(f"{source.path} does not fit{whose}. {error}") from None
            first.weights[name], first.growth[name] = new.weights, new.growth
            first.notes.extend(
                [f"From {source.path}{f', for {name}' * (len(exporters) > 1)}:\n{note}"] * bool(note)
            )
        elif stated:
            raise UsageError(
                "grow says where a policy's values go, but there is no policy. Give --init-from."
            )
    return first


def _stored_policy(source: Checkpoint, behavior: str, new: Policy) -> tuple[Policy, Weights]:
    """Returns a checkpoint's policy. It has the new run's flax code, and not the code that it names."""
    specs, config = source.specs(), source.config()
    if behavior not in specs:
        raise UsageError(f"It has no behavior {behavior}. It has: {', '.join(specs)}.")
    network, ppo = config.for_behavior(behavior)
    for key in ("encoder", "module"):
        if bool(getattr(network, key)) != bool(getattr(new.config, key)):
            raise UsageError(
                f"network.{key} is {getattr(network, key) or 'null'} in the checkpoint, and "
                f"{getattr(new.config, key) or 'null'} in this run. Give the same, or use distill.teacher."
            )
    code = new.config.model_dump(include=parents.CODE)
    policy = Policy(
        specs[behavior],
        network.model_copy(update=code),
        ppo.normalize_obs,
        frame_stack=config.env.frame_stack,
    )
    shapes, prefix = policy.weight_shapes(), named_arrays.weights_prefix(behavior)
    try:
        return policy, named_arrays.from_arrays(shapes, checkpoints.read(source), prefix)
    except Mismatch as mismatch:
        raise UsageError(f"Your own flax code cannot grow, and {mismatch}.") from None


def check_same_spaces(stored: Mapping[str, BehaviorSpec], specs: Mapping[str, BehaviorSpec]) -> None:
    """Raises `Mismatch` if a run's weights would mean something else in the spaces that it continues in."""
    for name in stored.keys() & specs.keys():
        _require_same_places(stored[name], specs[name])
        was, now = ActionLayout(stored[name].action_space), ActionLayout(specs[name].action_space)
        if not was.has_units_of(now):
            raise _other_space("action", stored[name].action_space, specs[name].action_space)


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
        before, after = [x for x in old_names if x in new_names], [x for x in new_names if x in old_names]
        if before != after:
            raise Mismatch(
                f"the order of the {kind}'s parts is {before} in the checkpoint, and {after} in this run"
            )


def _other_space(kind: str, old: Space, new: Space) -> Mismatch:
    was, now = spaces.short_text(old), spaces.short_text(new)
    return Mismatch(f"the {kind} space is {was} in the checkpoint, and {now} in this run")
