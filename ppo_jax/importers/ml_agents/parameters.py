"""Converts `environment_parameters` to `env.params` and `curriculum`.

ML-Agents has a curriculum for each parameter, and ppo_jax has one for all.
"""

from collections.abc import Mapping
from typing import Any

from ppo_jax.config.errors import validated
from ppo_jax.config.foreign import behavior_name
from ppo_jax.config.values import SettingError, shorten
from ppo_jax.importers.ml_agents.schema import Criteria, Curriculum, Lesson, Value

_POINTS = 64  # that stand for a sampler of several ranges


def convert(
    parameters: Mapping[str, Any], budgets: Mapping[str, float], notes: list[str]
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Returns the constant params, and the lessons.

    Args:
        budgets: By behavior, its `max_steps` as a share of `total_steps`.
    """
    courses = {name: _lessons(name, written, notes) for name, written in parameters.items()}
    values = {name: [_value(name, x.value, notes) for x in lessons] for name, lessons in courses.items()}
    constants = {name: x[0] for name, x in values.items() if len(x) == 1 and not isinstance(x[0], dict)}
    criteria = {
        name: [x.completion_criteria for x in lessons[:-1] if x.completion_criteria]
        for name, lessons in courses.items()
        if name not in constants
    }
    if not criteria:
        return constants, []

    def progress(criterion: Criteria) -> float:
        return round(min(max(criterion.threshold * budgets.get(criterion.behavior, 1), 0), 1), 6)

    def until(criterion: Criteria) -> dict[str, Any]:
        if criterion.measure == "progress":
            return {"measure": "progress", "at_least": progress(criterion)}
        return {
            "at_least": criterion.threshold,
            **({"min_episodes": criterion.min_lesson_length} if criterion.min_lesson_length else {}),
            **({"behavior": behavior_name(criterion.behavior)} if len(budgets) != 1 else {}),
        }

    if all(x.measure == "progress" for listed in criteria.values() for x in listed):
        marks = sorted({progress(x) for listed in criteria.values() for x in listed})
        conditions = [{"measure": "progress", "at_least": mark} for mark in marks]
        stages = [
            {name: sum(progress(x) <= mark for x in listed) for name, listed in criteria.items()}
            for mark in (-1, *marks)
        ]
    else:
        leader = max(criteria, key=lambda name: len(criteria[name]))
        conditions = list(map(until, criteria[leader]))
        stages = [
            {name: min(index, len(x)) for name, x in criteria.items()} for index in range(len(conditions) + 1)
        ]
        notes += [
            f"{shorten(name)}: its lessons now advance with those of {shorten(leader)}, since there is one "
            "curriculum."
            for name, listed in criteria.items()
            if list(map(until, listed)) != conditions[: len(listed)]
        ]
    lessons = [{"params": {name: values[name][index] for name, index in stage.items()}} for stage in stages]
    return constants, [
        lesson | {"until": x} for lesson, x in zip(lessons, conditions, strict=False)
    ] + lessons[-1:]


def _lessons(name: str, written: Any, notes: list[str]) -> list[Lesson]:
    key = ("environment_parameters", name)
    if not (isinstance(written, dict) and "curriculum" in written):
        value = validated(Value, written, key)
        notes += value.left_out(key)
        return [Lesson(value=value)]
    course = validated(Curriculum, written, key)
    notes += dict.fromkeys(note.rpartition("].")[2] for note in course.left_out(key))  # once for all lessons
    criteria = [lesson.completion_criteria for lesson in course.curriculum[:-1]]
    if None in criteria:
        raise SettingError(
            f"A lesson of {shorten(name)} has no completion_criteria. Only the last needs none.", key
        )
    if any(criterion and criterion.measure == "Elo" for criterion in criteria):
        notes.append(f"{shorten(name)}: a lesson cannot end on Elo, so it stays at its last lesson's value.")
        return course.curriculum[-1:]
    return course.curriculum


def _value(name: str, value: Value, notes: list[str]) -> Any:
    arguments = value.sampler_parameters
    if value.sampler_type == "constant":
        return arguments.value
    if value.sampler_type == "uniform":
        return {"uniform": [arguments.min_value, arguments.max_value]}
    if value.sampler_type == "gaussian":
        return {"normal": [arguments.mean, arguments.st_dev]}
    notes.append(f"{shorten(name)}: multirangeuniform is replaced by a choice of evenly spaced values.")
    total, points = sum(abs(high - low) for low, high in arguments.intervals) or 1, []
    for low, high in arguments.intervals:
        count = max(round(_POINTS * abs(high - low) / total), 1)
        points += [float(f"{low + (high - low) * (i + 0.5) / count:.6g}") for i in range(count)]
    return {"choice": points}
