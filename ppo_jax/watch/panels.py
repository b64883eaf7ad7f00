"""Keeps the viewer's one or two panels on the chosen models, and plays them on the same seeds."""

import contextlib
from collections.abc import Callable, Sequence

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.players import model_players
from ppo_jax.inference.video import seconds_per_step
from ppo_jax.watch.models import ModelFile, ModelIndex
from ppo_jax.watch.panel import Panel
from ppo_jax.watch.readout import rounded


class Panels:
    """Owns what is playing: the envs, the models in them, the episode and the tally.

    Args:
        settings: Returns the env that a policy is played in.
        seed: That of the first episode. Each later one adds 1.

    Attributes:
        frame: It rises whenever the pictures may have changed.
        dt: The seconds of a step; 0 for a game, which keeps its own pace.
        env_id, env_settings: The first panel's.
    """

    def __init__(self, index: ModelIndex, settings: Callable[[OnnxPolicy], EnvConfig], seed: int) -> None:
        self._index, self._settings_of = index, settings
        self.seed = self._first_seed = seed
        self._panels: list[Panel] = []
        self._settings: list[EnvConfig] = []  # of each panel's env
        self._results: dict[int, list[float]] = {}  # by seed, each panel's return
        self.frame, self.dt = 0, 0.0
        self.env_id: str | None = None

    def __len__(self) -> int:
        return len(self._panels)

    @property
    def steps(self) -> list[int]:
        return [panel.model.step for panel in self._panels]

    @property
    def env_settings(self) -> EnvConfig | None:
        return self._settings[0] if self._settings else None

    @property
    def keeps_own_pace(self) -> bool:
        """Whether the env runs by its own clock, and in its own window, as a game does."""
        return not all(panel.env.info.lockstep for panel in self._panels)

    @property
    def ended(self) -> bool:
        return all(panel.ended for panel in self._panels)

    @property
    def can_switch_in_episode(self) -> bool:
        """Returns whether newer models may take over now. A tally is of whole episodes of one model."""
        return all(panel.can_switch_in_episode for panel in self._panels) and not self._keeps_tally

    @property
    def _keeps_tally(self) -> bool:
        return len(self._panels) == 2 and not self.keeps_own_pace

    def show(self, models: Sequence[ModelFile | None], switch: bool) -> bool:
        """Opens or closes panels to have one for each model. Returns whether the episode must start again.

        Args:
            models: None stands for one that was pruned, which plays on from memory.
            switch: Whether a panel that has another model is to change now.
        """
        self.close(keep=len(models))
        must_start = False
        for position, model in enumerate(models):
            if position > len(self._panels):  # the one before it could not be loaded
                break
            is_wanted = position == len(self._panels) or (switch and self._panels[position].model != model)
            if model and is_wanted and (policy := self._index.load(model)):
                try:
                    must_start |= self._put(position, model, policy)
                except UsageError:
                    if model.path.exists():  # else it was pruned before the other behaviors' models were read
                        raise
        return must_start

    def _put(self, position: int, model: ModelFile, policy: OnnxPolicy) -> bool:
        """Puts a model in a panel. Returns whether that took a new env."""
        source, settings = self._index.source, self._settings_of(policy)
        if self._settings[position : position + 1] == [settings]:
            panel = self._panels[position]
            panel.switch(model, model_players(panel.env.info, source, policy, self.seed))
            return False
        with contextlib.ExitStack() as on_failure:
            purpose = ForPlaying(self.seed, renders=True, behavior=policy.metadata["behavior"])
            env = on_failure.enter_context(contextlib.closing(open_env(settings, purpose)))
            panel = Panel(env, model, model_players(env.info, source, policy, self.seed), self.seed)
            on_failure.pop_all()
        self.dt = seconds_per_step(env, policy) if env.info.lockstep else 0
        for replaced in self._panels[position : position + 1]:
            replaced.env.close()
        self._panels[position : position + 1], self._settings[position : position + 1] = [panel], [settings]
        self._results.clear()
        if position == 0:
            self.env_id = policy.metadata.get("env_id")
        return True

    def forget_results(self) -> None:
        """Clears the last returns and the tally, which were those of other models."""
        self._results.clear()
        for panel in self._panels:
            panel.last_episode = None

    def start(self, sample: bool) -> None:
        """Starts the episode of the present seed in all panels."""
        self.frame += 1
        for panel in self._panels:
            panel.start(self.seed, (self.seed - self._first_seed) % 2 == 1, sample)

    def step(self, sample: bool) -> None:
        """Takes a step in the panels whose episode has not ended."""
        self.frame += 1
        for panel in self._panels:
            if not panel.ended:
                panel.step(sample)
        if self.ended and self._keeps_tally:
            self._results[self.seed] = [x.last_episode[1] for x in self._panels if x.last_episode]

    def scenes(self) -> list[dict[str, object]]:
        return [panel.scene() for panel in self._panels]

    def seats(self) -> list[dict[str, object]]:
        """Returns each panel's entry in the page's JSON."""
        kept = {model.step for model in self._index.models}
        return [
            panel.describe()
            | self._index.describe(panel.model.step)
            | {"pruned": panel.model.step not in kept, "tally": self._tally(position)}
            for position, panel in enumerate(self._panels)
        ]

    def _tally(self, position: int) -> dict[str, object] | None:
        if not self._keeps_tally:
            return None
        pairs = [(returns[position], returns[1 - position]) for returns in self._results.values()]
        return {
            "episodes": len(pairs),
            "higher": sum(ours > theirs for ours, theirs in pairs),
            "mean_return": rounded(sum(ours for ours, _ in pairs) / len(pairs)) if pairs else None,
        }

    def close(self, keep: int = 0) -> None:
        """Closes all panels but the first `keep`."""
        while len(self._panels) > keep:
            self._settings.pop()
            self._panels.pop().env.close()
            self.frame += 1
