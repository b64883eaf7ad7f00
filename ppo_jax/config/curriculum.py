"""Defines and checks the lessons of the `curriculum` setting. See docs/curriculum.md."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, JsonValue

from ppo_jax.config.samplers import Sampler
from ppo_jax.config.section import Count, Number, Section
from ppo_jax.errors import UsageError, suggest

MAX_LESSONS = 64
PROGRESS = "progress"


def _check_sampler(value: Any) -> Any:
    Sampler.of(value)
    return value


SampledParams = dict[str, Annotated[JsonValue, AfterValidator(_check_sampler)]]  # constants or samplers


class Until(Section):
    """The condition on which a lesson ends and the next one starts."""

    measure: str = "episode_return"
    at_least: Number | None = None
    at_most: Number | None = None
    min_episodes: Count | None = None
    behavior: str | None = None


class Lesson(Section):
    """One step of a curriculum: values or samplers for env parameters, and when it ends."""

    name: str | None = None
    params: SampledParams = {}
    until: Until | None = None


def check_lessons(lessons: Sequence[Lesson], measures: Mapping[str, Collection[str]]) -> None:
    """Raises UsageError unless every lesson but the last has a condition that the env can meet.

    `measures` lists, for each behavior, the keys of the per-episode figures that a condition may use.
    """
    if len(lessons) > MAX_LESSONS:
        raise UsageError(f"The curriculum has {len(lessons):,} lessons, and the limit is {MAX_LESSONS}.")
    if lessons and lessons[-1].until:
        raise UsageError(
            f"curriculum[{len(lessons) - 1}] is the last lesson, so its `until` leads nowhere. Remove it, or "
            "add a lesson. To end the run at a score, set eval.stop_at_return."
        )
    for i, lesson in enumerate(lessons[:-1]):
        until, where = lesson.until, f"curriculum[{i}].until"
        if until is None or (until.at_least is None) == (until.at_most is None):
            raise UsageError(f"{where} needs one of at_least and at_most, as in until: {{at_least: 0.8}}.")
        if until.behavior not in (None, *measures):
            name = str(until.behavior)
            raise UsageError(f"{where}.behavior: the env has no behavior {name}. {suggest(name, measures)}")
        if until.measure == PROGRESS:
            if until.at_least is None or not 0 <= until.at_least <= 1:
                raise UsageError(f"{where}: progress is a share of total_steps. Give at_least, from 0 to 1.")
            continue
        if until.behavior is None and len(measures) > 1:
            raise UsageError(f"{where} needs a behavior to measure. {suggest('', measures)}")
        if until.measure not in (behavior_measures := measures[until.behavior or next(iter(measures))]):
            choices = [*behavior_measures, PROGRESS]
            raise UsageError(
                f"{where}.measure: there is no {until.measure}. {suggest(until.measure, choices)}"
            )
