"""This module scores a policy during training, in host envs of its own, so that training is left as it is."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from ppo_jax.algo.evaluate import EpisodeStats
from ppo_jax.algo.learner import Learner
from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.behaviors import BehaviorSplitter
from ppo_jax.envs.host.base import HostVectorEnv
from ppo_jax.envs.host.buffers import StepLayouts
from ppo_jax.inference.actors import Arrays, Players, random_actor
from ppo_jax.inference.envs import HostEpisodeEnv
from ppo_jax.inference.episodes import run_episodes
from ppo_jax.policy.policy import Weights
from ppo_jax.spaces import AGENT
from ppo_jax.training.programs.host_actor import ActFunction, HostActor

_MAX_ENVS = 16


class HostEvaluator:
    """A HostEvaluator plays the evaluation's episodes through `run_episodes`, with training's own networks.

    Each behavior acts through a `HostActor` as if its agents were so many envs. With a single agent that is
    the `training_actor` itself, so nothing more is compiled for it.

    Args:
        two_sided: A behavior that plays against a random opponent, and is scored on its own side.
    """

    def __init__(
        self,
        settings: EvalConfig,
        learners: Mapping[str, Learner],
        weight_shapes: dict[str, Weights],
        training_actor: HostActor,
        two_sided: str | None = None,
    ) -> None:
        self._two_sided = two_sided
        assert settings.episodes is not None
        self._settings, self._episodes, self._weight_shapes = settings, settings.episodes, weight_shapes
        self._training_actor, splitter = training_actor, training_actor.splitter
        self._actors = {AGENT: training_actor}
        if splitter.agent_spec:
            self._actors = {
                name: HostActor(
                    {AGENT: learners[name]},
                    {AGENT: weight_shapes[name]},
                    StepLayouts(spec, training_actor.layouts.num_envs * splitter.agents[name]),
                    BehaviorSplitter(spec),
                    training_actor.device,
                )
                for name, spec in splitter.specs.items()
            }
        self._compiled_bundle: Any = None
        self._env: HostEpisodeEnv | None = None

    def compile_jobs(self, compile_lowered: Callable[[Any], Any]) -> list[Callable[[], None]]:
        def bundle(weights: dict[str, Weights]) -> dict[str, Any]:
            return {name: actor.bundle({AGENT: weights[name]}) for name, actor in self._actors.items()}

        def compile_bundle() -> None:
            self._compiled_bundle = compile_lowered(lowered)

        lowered = jax.jit(bundle).lower(self._weight_shapes)
        new_actors = [actor for actor in self._actors.values() if actor is not self._training_actor]
        return [compile_bundle, *(actor.compile_job(compile_lowered) for actor in new_actors)]

    def open(self, training_env: HostVectorEnv, num_lessons: int) -> None:
        """Makes its envs, of the same kind as training's. They know `eval.params` as one more lesson."""
        env = training_env.make_evaluation_env(min(self._episodes, training_env.num_envs, _MAX_ENVS))
        self._env = HostEpisodeEnv(env)
        env.set_lesson(num_lessons + 1 if self._settings.params else 0)
        env.open()

    def evaluate(self, weights: dict[str, Weights]) -> dict[str, EpisodeStats]:
        assert self._env
        settings, bundles = self._settings, self._compiled_bundle(weights)
        random = np.random.default_rng(settings.seed)
        actors = {
            name: _BoundActor(actor, actor.bind(bundles[name]), random)
            for name, actor in self._actors.items()
        }
        focus = self._two_sided or next(iter(actors))
        opponent = random_actor(self._env.splitter.specs[focus], settings.seed) if self._two_sided else None
        players = Players(actors, focus, opponent)
        return run_episodes(self._env, players, self._episodes, settings.seed, settings.sample)

    def close(self) -> None:
        if self._env:
            self._env.close()


class _BoundActor:
    """A _BoundActor is a single-agent `HostActor` with its weights, as an `Actor`.

    The compiled batch has training's size, and a smaller one takes its first rows.
    """

    def __init__(self, actor: HostActor, act: ActFunction, random: np.random.Generator) -> None:
        self._actor, self._act, self._random = actor, act, random
        self._input_words, self._output_words = actor.inputs.zeros(), actor.outputs.zeros()
        self._inputs = actor.inputs.views(self._input_words)
        self._actions = actor.layouts.action.views(self._output_words)

    def act(self, obs: Mapping[str, Any], mask: Any, first: np.ndarray, sample: bool) -> Arrays:
        inputs, count = self._inputs, len(first)
        for name, leaf in obs.items():
            inputs[name][:count] = leaf
        if mask is not None:
            inputs["mask"][:count] = mask
        inputs["terminated"][:count] = first  # which clears their memory
        if sample:  # with no noise, the draw is the most likely action
            gumbel, normal = inputs[f"{AGENT}/gumbel"], inputs[f"{AGENT}/normal"]
            gumbel[...] = self._random.gumbel(size=gumbel.shape)
            normal[...] = self._random.standard_normal(normal.shape)
        self._output_words[:] = self._act(self._input_words)
        self._input_words[self._actor.memory_in] = self._output_words[self._actor.memory_out]
        return {name: leaf[:count].copy() for name, leaf in self._actions.items()}
