"""Keeps the viewer's one or two panels on the chosen models, and plays them on the same seeds."""

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ppo_jax.config.schema import EnvConfig
from ppo_jax.envs.opener import ForPlaying, open_env
from ppo_jax.errors import UsageError
from ppo_jax.export.runtime import OnnxPolicy
from ppo_jax.inference.players import model_players
from ppo_jax.inference.video import seconds_per_step
from ppo_jax.watch.agents import Agent
from ppo_jax.watch.duel import Duel, Outcomes, Side, sides_of
from ppo_jax.watch.models import ModelFile, ModelIndex
from ppo_jax.watch.panel import Panel, Played, describe_last
from ppo_jax.watch.readout import rounded


class _Loaded(NamedTuple):
    model: ModelFile
    policy: OnnxPolicy


class Panels:
    """Owns what is playing: the envs, the models in them, the episode and the tally.

    Two panels differ only in the model that is shown. Both have the env of the newer model and, unless it is
    a game, that model's other behaviors.

    Args:
        settings: Returns the env that a policy is played in.
        seed: That of the first episode. Each later one adds 1.

    Attributes:
        frame: It rises whenever the pictures may have changed.
        dt: The seconds of a step; 0 for a game, which keeps its own pace.
        duel: While a person plays, it has the env and the players of the only panel, which rests.
        outcomes: Those of the person's games.
    """

    def __init__(self, index: ModelIndex, settings: Callable[[OnnxPolicy], EnvConfig], seed: int) -> None:
        self._index, self._settings_of = index, settings
        self.seed = self._first_seed = seed
        self._panels: list[Panel] = []
        self._loaded: list[_Loaded] = []  # each panel's model
        self._results: dict[int, list[Played]] = {}  # by seed, each panel's episode
        self._last_results: list[Played | None] = [None, None]  # of the last seed that both have ended
        self.frame, self.dt = 0, 0.0
        self.env_id: str | None = None
        self.env_settings: EnvConfig | None = None
        self.duel: Duel | None = None
        self.outcomes = Outcomes()
        self._agent: Agent | None = None

    def __len__(self) -> int:
        return len(self._panels)

    @property
    def steps(self) -> list[int]:
        return [panel.model_step for panel in self._panels]

    @property
    def sides(self) -> dict[str, Side]:
        """Those that a person can play."""
        return sides_of(self._panels[0].env.info, self._panels[0].players) if self._panels else {}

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
        if self.duel:
            return False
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
        loaded = self._loaded[: len(models)]
        for position, model in enumerate(models):
            if position > len(loaded):  # the one before it could not be loaded
                break
            is_wanted = position == len(loaded) or (switch and loaded[position].model != model)
            if model and is_wanted and (policy := self._index.load(model)):
                loaded[position : position + 1] = [_Loaded(model, policy)]
        if loaded == self._loaded:
            return False
        try:
            return self._seat(loaded)
        except UsageError:
            if all(x.model.path.exists() for x in loaded if x not in self._loaded):
                raise
            return False  # it was pruned before the other behaviors' models were read

    def _seat(self, loaded: list[_Loaded]) -> bool:
        """Gives each model a panel, or raises and changes none. Returns whether that took a new env."""
        newest = max(loaded, key=lambda x: x.model.step).policy
        settings = self._settings_of(newest)
        kept = self._panels[: len(loaded)] if settings == self.env_settings else []
        envs, players = [panel.env for panel in kept], []
        with contextlib.ExitStack() as on_failure:
            while len(envs) < len(loaded):
                purpose = ForPlaying(self.seed, renders=True, behavior=newest.metadata["behavior"])
                envs.append(on_failure.enter_context(contextlib.closing(open_env(settings, purpose))))
            for env, entry in zip(envs, loaded, strict=True):
                if entry in self._loaded:  # its files may be gone
                    players.append(self._panels[self._loaded.index(entry)].players)
                else:
                    players.append(model_players(env.info, self._index.source, entry.policy, self.seed))
            added = [
                Panel(envs[i], loaded[i].model.step, players[i], self.seed)
                for i in range(len(kept), len(loaded))
            ]
            on_failure.pop_all()
        self.close(keep=len(kept))
        for panel, entry, its_players in zip(kept, loaded, players, strict=False):
            if panel.players is not its_players:
                panel.switch(entry.model.step, its_players)
        self._panels, self._loaded, self.env_settings = kept + added, loaded, settings
        self.env_id = newest.metadata.get("env_id")
        self.dt = seconds_per_step(envs[0], newest) if envs[0].info.lockstep else 0
        self._results.clear()
        if added:
            self.forget_results()
        return bool(added)

    def forget_results(self) -> None:
        """Clears the last episodes and the tally, which were played in another way."""
        self._results, self._last_results = {}, [None, None]
        for panel in self._panels:
            panel.last_episode = None

    def show_agent(self, agent: Agent | None) -> None:
        """Has all panels show this agent. None follows whichever is in play."""
        self._agent, self.frame = agent, self.frame + 1
        for panel in () if self.duel else self._panels:
            panel.show_agent(agent)

    def start(self, sample: bool | None, side: str | None = None) -> None:
        """Starts the episode of the present seed in all panels, or a duel in which a person has `side`."""
        self.frame += 1
        self.duel = None
        if side in self.sides:
            self.seed += 1  # the person may have seen the cards of this one
            first = self._panels[0]
            self.duel = Duel(
                first.env, first.players, first.model_step, self.sides[side], self.seed, sample, self.outcomes
            )
            return
        newest = max(self._panels, key=lambda panel: panel.model_step) if self._keeps_tally else None
        for panel in self._panels:
            panel.start(self.seed, (self.seed - self._first_seed) % 2 == 1, sample, others_of=newest)
            panel.show_agent(self._agent)

    def step(self) -> None:
        """Takes a step in the panels whose episode has not ended."""
        self.frame += 1
        for panel in self._panels:
            if not panel.ended:
                panel.step()
        if self.ended and self._keeps_tally:
            self._results[self.seed] = [panel.last_episode for panel in self._panels if panel.last_episode]
            self._last_results = [*self._results[self.seed]]

    def scenes(self) -> list[dict[str, object]]:
        return [self.duel.scene()] if self.duel else [panel.scene() for panel in self._panels]

    def seats(self) -> list[dict[str, object]]:
        """Returns each panel's entry in the page's JSON."""
        kept = {model.step for model in self._index.models}
        return [
            (self.duel or panel).describe()
            | self._index.describe(panel.model_step)
            | {"pruned": panel.model_step not in kept, "tally": None}
            | (self._comparison(position) if self._keeps_tally else {})
            for position, panel in enumerate(self._panels)
        ]

    def _comparison(self, position: int) -> dict[str, object]:
        """Returns a seat's keys that count only episodes which both panels have ended."""
        pairs = [(x[position].episode_return, x[1 - position].episode_return) for x in self._results.values()]
        tally = {
            "episodes": len(pairs),
            "higher": sum(ours > theirs for ours, theirs in pairs),
            "tied": sum(ours == theirs for ours, theirs in pairs),
            "mean_return": rounded(sum(ours for ours, _ in pairs) / len(pairs)) if pairs else None,
        }
        return {"tally": tally} | describe_last(self._last_results[position])

    def close(self, keep: int = 0) -> None:
        """Closes all panels but the first `keep`."""
        while len(self._panels) > keep:
            self._loaded.pop()
            self._panels.pop().env.close()
            self.frame += 1
        if not self._panels:
            self.env_settings = self.duel = None
