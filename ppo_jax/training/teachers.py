"""Opens the teacher that `distill.teacher` names, and fits it to the student's env.

A run keeps its teacher's weights in its checkpoints, and the rest in its record. So it continues exactly,
whatever becomes of the teacher's own run.
"""

import functools
import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ppo_jax import spaces
from ppo_jax.algo.distillation import Leaves, Teacher
from ppo_jax.config.schema import Config, DistillConfig, NetworkConfig
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.parts import Element, Part, plain_parts
from ppo_jax.policy.policy import Policy, Weights
from ppo_jax.policy.preprocessing import flattened
from ppo_jax.run import checkpoints, directory, named_arrays
from ppo_jax.run.index import Checkpoint
from ppo_jax.run.record import StoredPolicy
from ppo_jax.training import parents
from ppo_jax.training.growth import matching


def open_teacher(
    config: Config, behavior: str, student: Policy, is_lockstep: bool, start: Checkpoint | None
) -> Teacher | None:
    """Returns a behavior's teacher, if it has one. `start` is the checkpoint that the run continues from."""
    settings = config.distill_for(behavior)
    if not settings.teacher:
        if settings.only:
            raise UsageError("distill.only is set, but there is no teacher. Set distill.teacher.")
        return None
    if config.behavior(behavior).frozen:
        return None
    stored = start.record.teachers.get(behavior) if start else None
    if stored:  # its weights come with the rest of the state
        policy = stored_policy(stored)
        weights = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), policy.weight_shapes())
    else:
        policy, weights = _read(directory.find_checkpoint(settings.teacher), settings, behavior)
    try:
        if policy.memory_size and not is_lockstep:
            raise UsageError(
                "It has a memory or stacks frames, and a game's rollout holds only pieces of episodes. Use a "
                "teacher without either."
            )
        return Teacher(policy, weights, _view(policy, student, settings), *_action_units(policy, student))
    except UsageError as error:
        raise UsageError(f"{settings.teacher} cannot teach in this env. {error}") from None


def stored_policy(stored: StoredPolicy) -> Policy:
    spec = spaces.BehaviorSpec.from_json(stored.spec)
    return Policy(spec, stored.network, stored.normalize_obs, frame_stack=stored.frame_stack)


def as_stored(policy: Policy) -> StoredPolicy:
    """Every setting is written out, so that no later default can change the policy."""
    return StoredPolicy(
        spec=policy.spec.to_json(),
        network=NetworkConfig(**policy.config.model_dump()),
        normalize_obs=policy.featurize.normalize,
        frame_stack=policy.frame_stack,
    )


def _read(checkpoint: Checkpoint, settings: DistillConfig, student: str) -> tuple[Policy, Weights]:
    name, known = settings.behavior or parents.stored_behavior(checkpoint, student), checkpoint.specs()
    if name not in known:
        raise UsageError(
            f"The teacher {checkpoint.path} has no behavior {name}. Set distill.behavior. "
            f"{suggest(name, known)}"
        )
    policy = Policy.of(checkpoint.config(), name, known[name])
    arrays, prefix = checkpoints.read(checkpoint), named_arrays.weights_prefix(name)
    try:
        return policy, named_arrays.from_arrays(policy.weight_shapes(), arrays, prefix)
    except named_arrays.Mismatch as mismatch:
        raise UsageError(f"The code of the teacher's network has changed: {mismatch}. Restore it.") from None


def _view(teacher: Policy, student: Policy, settings: DistillConfig) -> functools.partial[Leaves]:
    """Returns the function that finds the teacher's observation in the env's."""
    seen = plain_parts({name: teacher.featurize.leaves[name] for name in teacher.actor_inputs})
    matching.refuse_unknown(settings.obs, seen, "distill.obs")
    given = plain_parts(student.featurize.leaves)
    found = matching.match(seen, given, settings.obs, "distill.obs")
    places = {}
    for name, part in seen.items():
        own = {x.place: found[x] for x in part.elements()}
        if any(found[x].choice != x.choice for x in part.elements()) or _has_more_choices(part, own, given):
            raise UsageError(f"Its {name} was {part}, and the env has other choices.")
        if any(spaces.dtype_of(given[leaf].leaf) != spaces.dtype_of(part.leaf) for leaf, *_ in own.values()):
            raise UsageError(f"Its {name} was {part}, and the env's has another dtype.")
        by_leaf = itertools.groupby(own.values(), lambda x: x.leaf)
        places[name] = part.shape, [(leaf, np.array([x.place for x in run])) for leaf, run in by_leaf]
    return functools.partial(_gathered, {name: x for name, x in places.items() if x[1]})


def _has_more_choices(part: Part, places: Mapping[int, Element], given: Mapping[str, Part]) -> bool:
    if part.kind != "choices":
        return False
    choices = {leaf: given[leaf].choices() for leaf in {x.leaf for x in places.values()}}
    return part.choices() != [choices[x.leaf][x.place] for x in places.values()]


def _gathered(
    places: Mapping[str, tuple[tuple[int, ...], list[tuple[str, np.ndarray]]]], obs: Leaves
) -> Leaves:
    def taken(leaf: str, columns: np.ndarray) -> jax.Array:
        x = flattened(obs[leaf])
        return x if np.array_equal(columns, np.arange(x.shape[1])) else x[:, columns]

    return {
        name: jnp.concatenate([taken(*piece) for piece in pieces], 1).reshape(-1, *shape)
        for name, (shape, pieces) in places.items()
    }


def _action_units(teacher: Policy, student: Policy) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `ratio` and the `shift` of `Teacher`."""
    old, new = teacher.actions, student.actions
    shapes = [[(name, x.shape) for name, x in layout.leaves.items()] for layout in (old, new)]
    choices = [spaces.choice_ranges(policy.spec.action_space) for policy in (teacher, student)]
    if (
        shapes[0] != shapes[1]
        or choices[0] != choices[1]
        or (teacher.config.squash and not old.has_units_of(new))
    ):
        raise UsageError(
            f"Its actions are {spaces.short_text(teacher.spec.action_space)}, and the env's are "
            f"{spaces.short_text(student.spec.action_space)}. To fit it to the env first, give it to "
            "--init-from, with --stop-at-step 0."
        )
    if teacher.config.squash != student.config.squash:
        raise UsageError(f"Set network.squash={str(teacher.config.squash).lower()}, as the teacher has it.")
    ratio = np.where(old.scale > 0, old.scale / new.unit, 1)
    return ratio.astype(np.float32), ((old.centre - new.centre) / new.unit).astype(np.float32)
