"""From the `curriculum` and `self_play` settings to their parts of the algorithm."""

from collections.abc import Mapping

from ppo_jax.algo.backend import Backend
from ppo_jax.algo.curriculum import Curriculum, Rule
from ppo_jax.algo.metrics import sum_names
from ppo_jax.algo.self_play import SelfPlay
from ppo_jax.config.curriculum import PROGRESS, check_lessons
from ppo_jax.config.schema import Config
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils.collectives import Collectives


def curriculum(config: Config, splitter: BehaviorSplitter, collectives: Collectives) -> Curriculum | None:
    measures = {name: sum_names(metrics) for name, metrics in splitter.metric_names.items()}
    check_lessons(config.curriculum, measures)
    rules = []
    for until in (lesson.until for lesson in config.curriculum if lesson.until):
        sign, threshold = (1, until.at_least) if until.at_most is None else (-1, until.at_most)
        assert threshold is not None and config.env.num_envs
        if until.measure == PROGRESS:
            rules.append(Rule(None, 0, sign, threshold, 0))
            continue
        name = until.behavior or next(iter(measures))
        # Short episodes end first, so a few would be no fair sample of what all the envs are playing.
        enough = until.min_episodes or max(100, 2 * config.env.num_envs * splitter.agents[name])
        rules.append(Rule(name, measures[name].index(until.measure), sign, threshold, min(enough, 2**24)))
    return Curriculum(rules, collectives) if config.curriculum else None


def two_sided(config: Config, agents: Mapping[str, int]) -> str | None:
    """The behavior that plays against itself."""
    if not config.self_play:
        return None
    name = config.self_play.behavior or (next(iter(agents)) if len(agents) == 1 else "")
    if name not in agents:
        raise UsageError(
            f"self_play.behavior must name the behavior that has both sides. {suggest(name, agents)}"
        )
    if agents[name] % 2:
        raise UsageError(
            f"self_play needs an even number of agents, half for each side, and {name} has {agents[name]}. "
            "Make both sides agents of one behavior of a pj.MultiAgentEnv."
        )
    return name


def self_play(
    config: Config,
    splitter: BehaviorSplitter,
    backends: Mapping[str, Backend],
    batch: int,
    collectives: Collectives,
) -> SelfPlay | None:
    settings, name = config.self_play, two_sided(config, splitter.agents)
    if not (settings and name and settings.snapshot_every_steps):
        return None
    every = min(-(-settings.snapshot_every_steps // batch), 2**31 - 1)
    backend, agents = backends[name], splitter.agents[name]
    return SelfPlay(name, backend, agents, settings.pool_size, every, settings.latest_share, collectives)
