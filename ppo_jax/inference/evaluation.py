"""Opens a model's env with its players, and plays it there for a score or a video."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import onnxruntime

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.envs.simulators import exists_once
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference import scores, video
from ppo_jax.inference.actors import RandomActor
from ppo_jax.inference.load import load_policy, run_at
from ppo_jax.inference.players import Match, model_players


@dataclass
class Evaluation:
    """Opens the env and the players anew for each use, since only a new game starts from its seed again.

    Attributes:
        source, policy, against: As for `model_players`.
        seed: None takes `scores.default_seed`.
        sample: None lets each model act as its metadata says.
    """

    source: str
    policy: OnnxPolicy
    settings: EnvConfig
    episodes: int
    seed: int | None
    sample: bool | None = None
    against: str | None = None
    eval_params: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._run, self._behavior = run_at(self.source), self.policy.metadata["behavior"]
        self._scored_at_once = self.episodes

    @contextlib.contextmanager
    def open(
        self, num_envs: int = 1, renders: bool = False, step: int | None = None, in_worker: bool = False
    ) -> Iterator[Match]:
        """Yields a match that draws the same random numbers each time. `step` chooses another model."""
        purpose = ForPlaying(
            self._seed_for(True), num_envs, renders, self.eval_params, self._behavior, in_worker
        )
        with contextlib.closing(open_env(self.settings, purpose)) as env:
            seed, policy = self._seed_for(env.info.seeds_overlap), self.policy
            onnxruntime.set_seed(seed)  # a model is seeded as it loads
            if self.sample or policy.sample or step is not None:
                which = (policy.step if step is None else step, self._behavior) if self._run else ()
                policy = load_policy(self.source, *which)
            players = model_players(env.info, self.source, policy, seed, self.against)
            actors = (*players.actors.values(), players.opponent)
            is_random = any(isinstance(x, RandomActor) or scores.samples(x, self.sample) for x in actors)
            if is_random or env.buffers.keys() - players.actors.keys() or not env.info.ignores_batch_size:
                self._scored_at_once = num_envs  # so that a later score is of these same episodes
            yield Match(env, players, seed)

    def _seed_for(self, seeds_overlap: bool) -> int:
        if self.seed is not None:
            return self.seed
        in_training = self._run.config().eval if self._run else None
        return scores.default_seed(self.episodes, in_training, seeds_overlap)

    def may_crash(self) -> bool:
        """Returns whether the env is worth a worker, which slows every step."""
        if self.settings.workers is not None:
            return self.settings.workers > 0
        return bool(self._run and any(x.record.env_faults for x in self._run.checkpoints()))

    def record(self, path: Path, side_by_side: bool) -> None:
        """Writes a video of the first episode, with `side_by_side` by three models of the run."""
        steps: Mapping[str, int | None] = {"": None}
        if side_by_side and self._run:
            if exists_once(self.settings):
                raise UsageError(
                    "--side-by-side needs three copies of an env that exists once. Leave it out."
                )
            steps = video.early_middle_best(self._run, self._behavior)
        with contextlib.ExitStack() as opened:
            takes = {x: opened.enter_context(self.open(renders=True, step=step)) for x, step in steps.items()}
            dt = video.seconds_per_step(next(iter(takes.values())).env, self.policy)
            video.record(takes, dt, path, self.sample)

    def score(self) -> dict[str, object]:
        """Returns the figures of `scores.score`, and what they were played with."""
        with self.open(self._scored_at_once, in_worker=self.may_crash()) as (env, players, seed):
            env.survive_faults(self.settings.allowed_fault_rate())
            report = scores.score(env, players, self.episodes, seed, self.sample) | {"seed": seed}
        if "wins" in report:
            report["against"] = self.against or "random"
        elif self.against and players.opponent:
            raise UsageError(
                f"--against had no one to play, since all agents of {players.focus} are on one team. "
                "Leave it out."
            )
        return report | ({"time_scale": env.info.time_scale} if env.info.time_scale else {})
