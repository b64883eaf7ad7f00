"""Plays a run's models against each other, for `evaluate --round-robin`."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime

from ppo_jax.algo.self_play.sides import Sides
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.envs.info import EnvInfo
from ppo_jax.errors import TrainingError, UsageError
from ppo_jax.inference.actors import OnnxActor, Players
from ppo_jax.inference.episodes import EpisodeRunner, run_episodes
from ppo_jax.inference.evaluation import Evaluation
from ppo_jax.inference.load import load_policy
from ppo_jax.inference.players import Match
from ppo_jax.inference.standings import Record, Standings
from ppo_jax.run import index
from ppo_jax.run.directory import RunDirectory

Team = Mapping[str, OnnxActor]  # one step's models, by behavior


def round_robin(
    run: RunDirectory, evaluation: Evaluation, named: Sequence[str] | None, most: int
) -> Standings:
    """Plays `evaluation.episodes` games for each pair of models. They sample, unless it says otherwise.

    Args:
        named: The models to play, each a step, `latest` or `best`. None takes up to `most` of the run's.
    """
    sample, games = evaluation.sample is not False, evaluation.episodes
    with evaluation.open(games, in_worker=evaluation.may_crash()) as match:
        match.env.survive_faults(evaluation.settings.allowed_fault_rate())
        sides = _sides(run, match.env.info)
        kept, marks = _kept_steps(run, sides), _marked_steps(run)
        steps = _named_steps(named, kept, marks) if named else _spread(kept, marks, most)
        if len(steps) < 2:
            way = "Name more in --models" if named else "Train with export.history, or keep more checkpoints"
            raise UsageError(f"A round robin needs two models, and has {len(steps)}. {way}.")
        teams = {step: _team(run, step, sides, match) for step in steps}
        records: dict[tuple[int, int], Record] = {}
        if sides.two_sided:
            # Both halves have the same episodes, in which the two models have changed places.
            for older, newer in itertools.combinations(steps, 2):
                there = _play(match, sides, teams[older], teams[newer], games - games // 2, sample)
                back = _play(match, sides, teams[newer], teams[older], games // 2, sample)
                records[older, newer] = Record.total([there, back.of_opponent()])
        else:
            for first, second in itertools.product(steps, steps):
                records[first, second] = _play(match, sides, teams[first], teams[second], games, sample)
    if not any(record.games for record in records.values()):
        raise TrainingError("All games ended in a fault of the env, so there is no table.")
    return Standings(sides, steps, marks, len(kept), records, games, sample, match.seed)


def _sides(run: RunDirectory, env: EnvInfo) -> Sides:
    """Returns those of self-play, or else the env's two behaviors, or the halves of its only one."""
    names = list(env.behaviors if env.lockstep else run.record.behaviors)  # a game's may appear late
    sides = Sides.of(run.config(), names)
    if not sides and len(names) > 2:
        raise UsageError(
            f"--round-robin needs two sides, and this env has the behaviors {', '.join(names)}. Train with "
            "self_play.sides, which says who plays whom."
        )
    sides = sides or Sides((names[0],), (names[-1],))
    if (name := sides.two_sided) and not env.has_two_sides(name):
        count = env.agents[name]
        raise UsageError(
            f"--round-robin needs two sides: two behaviors, or one with an even number of agents. {name} has "
            f"{count:,} agent{'s' * (count > 1)}. To compare its models, evaluate each with --step."
        )
    return sides


def _kept_steps(run: RunDirectory, sides: Sides) -> list[int]:
    """Returns the steps of the checkpoints and of the history that have a model for all who play."""
    in_history = set.intersection(*(set(run.history(name)) for name in sides.behaviors))
    return sorted(in_history | {x.step for x in run.checkpoints() if set(sides.behaviors) <= set(x.specs())})


def _marked_steps(run: RunDirectory) -> dict[str, int]:
    best = index.best(run.checkpoints())
    return {"latest": run.checkpoint("latest").step} | ({"best": best.step} if best else {})


def _named_steps(named: Sequence[str], kept: Sequence[int], marks: Mapping[str, int]) -> list[int]:
    known = {str(step): step for step in kept} | dict(marks)
    for name in named:
        if name not in known:
            raise UsageError(f"--models has {name!r}, which the run lacks. It has {', '.join(known)}.")
    return sorted({known[name] for name in named})


def _spread(kept: Sequence[int], marks: Mapping[str, int], most: int) -> list[int]:
    """Returns the latest and the best step, and others at even intervals of `kept` from its first."""
    marked = set(marks.values()).intersection(kept)
    others = [step for step in kept if step not in marked]
    count = min(most - len(marked), len(others))
    return sorted(marked | {others[i * len(others) // count] for i in range(count)})


def _team(run: RunDirectory, step: int, sides: Sides, match: Match) -> Team:
    team = {}
    for place, name in enumerate(sides.behaviors):
        # A model is seeded as it loads, and two with one seed would draw the same numbers.
        onnxruntime.set_seed(int(np.random.SeedSequence([match.seed, step, place]).generate_state(1)[0]))
        team[name] = OnnxActor(load_policy(run.path, step, name))
        if spec := match.env.info.specs.get(name):
            team[name].policy.check_fit(spec)
    return team


def _play(match: Match, sides: Sides, own: Team, other: Team, games: int, sample: bool) -> Record:
    """Returns the results of `own` on the first side. With one behavior, its side alternates by episode."""
    if not games:
        return Record()
    focus, has_met_opponent = sides.first[0], False
    actors = {**match.players.actors, **other} | {name: own[name] for name in sides.first}
    players = Players(actors, focus, other[focus] if sides.two_sided else None)

    def observe(runner: EpisodeRunner, ended: list[Episode]) -> None:
        nonlocal has_met_opponent
        has_met_opponent = runner.has_met_opponent

    played = run_episodes(match.env, players, games, match.seed, sample, observe)
    if sides.two_sided and not has_met_opponent:
        raise UsageError(f"--round-robin needs two sides, and all agents of {focus} are on one team.")
    leads = np.array([episode.lead for episode in played[focus]])
    if not sides.two_sided and match.env.info.lockstep:  # as in self-play, the side that earned more has won
        agents = match.env.info.agents
        totals = {x: agents[x] * np.array([y.episode_return for y in played[x]]) for x in sides.behaviors}
        leads = np.sum([totals[x] if x in sides.first else -totals[x] for x in sides.behaviors], 0)
    return Record.of(leads[[not episode.has_faulted for episode in played[focus]]])
