"""A panel of the viewer: one model playing in one env."""

from typing import NamedTuple

from ppo_jax.envs.host.base import HostEnv
from ppo_jax.envs.host.episodes import Episode
from ppo_jax.errors import UsageError
from ppo_jax.inference.actors import OnnxActor, Players, RandomActor
from ppo_jax.inference.episodes import EpisodeRunner
from ppo_jax.inference.video import Camera
from ppo_jax.watch.agents import Agent, Agents
from ppo_jax.watch.readout import Readout, picture, rounded


class Played(NamedTuple):
    """An episode that has ended, with the steps of the models that began and that ended it."""

    seed: int
    episode_return: float
    first_step: int
    last_step: int


def describe_last(played: Played | None) -> dict[str, object]:
    """Returns the keys of a seat that tell of its last episode."""
    return {
        "last_seed": played and played.seed,
        "last_return": played and rounded(played.episode_return),
        "last_first_step": played and played.first_step,
        "last_step": played and played.last_step,
    }


class Panel:
    """Plays one episode, and gives the page its numbers and its picture.

    Models choose as soon as a state is there, so the numbers are those of the pictured state. An agent that
    waits keeps those of its last decision. Unless an agent is chosen, they are those of the focus's first
    that decides and is not the opponent's. A game starts its own episodes, so its panel goes on with the next
    that begins, and never ends. The page's JSON lists the panels as `seats`.

    Attributes:
        model_step, players: The step of the model that plays, and the players of that step.
    """

    def __init__(self, env: HostEnv, model_step: int, players: Players, seed: int) -> None:
        self.env, self.model_step, self.players = env, model_step, players
        self.last_episode: Played | None = None
        self._render_error = ""
        self._chosen: Agent | None = None
        self.start(seed, swap_sides=False)

    @property
    def ended(self) -> bool:
        return self.runner.is_finished

    @property
    def can_switch_in_episode(self) -> bool:
        """Whether another model could take over now. It would lack a recurrent one's memory."""
        has_memory = any(actor.memory_size for actor in self.runner.players.actors.values())
        return not (self.env.info.lockstep and (self.ended or has_memory))

    @property
    def _has_model(self) -> bool:
        """Whether a model has the focus, and not a person at the keyboard."""
        return isinstance(self.players.actors[self.players.focus], OnnxActor)

    @property
    def _turn(self) -> int:
        """The steps that the episode has taken. The tally counts the next one already."""
        tally, env = self.runner.tally, self._camera.env
        return int(tally.steps[env]) - int(tally.playing[env])

    def switch(self, model_step: int, players: Players) -> None:
        """Has other players take over, and choose for the pictured state."""
        self.model_step = self._others_step = model_step
        self.players = players
        self.runner.seat(players)
        self._agents.decisions.clear()
        self._choose()

    def show_agent(self, agent: Agent | None) -> None:
        """Shows this agent from now on, in later episodes too. None follows whichever is in play."""
        self._chosen = agent
        self._observe(has_stepped=False)

    def start(
        self, seed: int, swap_sides: bool, sample: bool | None = None, others_of: "Panel | None" = None
    ) -> None:
        """Starts episode 0 of `seed`, so that the seed which the page shows gives the same one in a video.

        Args:
            others_of: The panel whose models play the other behaviors, if not this one.
        """
        info, focus, others_of = self.env.info, self.players.focus, others_of or self
        spec = info.specs[focus]
        actors = {**others_of.players.actors, focus: self.players.actors[focus]}
        opponent = self.players.opponent and RandomActor(spec, seed)  # with the same draws in every panel
        episodes = 1 if info.lockstep else None
        self.runner = EpisodeRunner(self.env, Players(actors, focus, opponent), episodes, seed, swap_sides)
        self._seed, self._sample = seed, sample
        self._first_step, self._others_step = self.model_step, others_of.model_step
        self._camera = Camera(self.runner)
        self._camera.renders &= not self._render_error and (self._has_model or not info.shows_secrets)
        self._agents, self._readout = Agents(self.runner), Readout(spec, focus, info.action_names)
        self._followed = self._shown = Agent(focus, 0)
        self._observe(has_stepped=True)
        self._choose()

    def step(self) -> list[Episode]:
        """Takes a step, and returns the episode that it ended, if any."""
        for episode in (ended := self.runner.step(self._sample)):
            self.last_episode = Played(self._seed, episode.episode_return, self._first_step, self.model_step)
        self._agents.look()
        self._observe(has_stepped=True)
        self._choose()
        return ended

    def _agent_to_show(self) -> Agent:
        focus, agents = self.players.focus, self._agents
        if (slot := self._camera.follow()) is not None:
            self._followed = Agent(focus, slot)
        elif self.env.info.lockstep:  # in a game, the next episode's agent is not known yet
            own = [agent for agent in agents.in_play(focus) if self.runner.tally.scored[agent.slot]]
            if own and self._followed not in own:
                self._followed = own[0]
        return self._chosen if self._chosen and agents.exists(self._chosen) else self._followed

    def _observe(self, has_stepped: bool) -> None:
        """Gives the traces and the camera what the shown agent observes, or last observed."""
        agent, info = self._agent_to_show(), self.env.info
        is_other, self._shown = agent != self._shown, agent
        if is_other:  # a line must not join the values of two agents
            self._readout = Readout(info.specs[agent.behavior], agent.behavior, info.action_names)
            self._camera.see({}, 0)
        if self._agents.decides(agent) and (has_stepped or is_other):
            obs, row = self.env.buffers[agent.behavior].obs, agent.slot
        elif is_other and agent in self._agents.decisions:
            obs, _, row = self._agents.decisions[agent]
        else:
            return
        self._readout.observe(obs, row)
        self._camera.see(obs, row)

    def _choose(self) -> None:
        """Has the models choose for the pictured state. A person at the keyboard chooses only at the step."""
        if self.ended:
            return
        if self._turn == 0 and (self.env.info.lockstep or self.runner.deciding_slot() is not None):
            self._first_step = self.model_step
        if self._has_model:
            self.runner.choose(self._sample)
            self._agents.keep_decisions()

    def describe(self) -> dict[str, object]:
        """Returns the panel's entry in the page's `seats`."""
        tally, players = self.runner.tally, self.runner.players
        side = "first" if tally.agents == 1 or tally.scored[0] else "second"
        others = [name for name in self.env.info.behaviors if name != players.focus]
        return {
            "step": self.model_step,
            "first_step": self._first_step,
            "ended": self.ended,
            **describe_last(self.last_episode),
            "episode_step": self._turn,
            "episode_return": rounded(self._camera.episode_return),
            "scored_agents": int(tally.scored[: tally.agents].sum()) if tally.agents > 1 else 1,
            "side": side if players.opponent else None,
            "opponent": "a random player" if players.opponent else None,
            "others": {name: self._others_step if name in players.actors else None for name in others},
            "agents": self._agents.describe() if self._has_model else [],
            **self._describe_shown(),
        }

    def _describe_shown(self) -> dict[str, object]:
        """Returns the keys of a seat that tell of the agent whose numbers it has."""
        agent, agents = self._shown, self._agents
        _, outputs, row = agents.decisions.get(agent, ({}, {}, 0))
        self._readout.set_outputs(outputs, row)
        shown = {
            **agent._asdict(),
            "state": agents.state(agent),
            "has_model": agents.has_model(agent),
            "return": rounded(agents.returns[agent.behavior][agent.slot]) if agents.exists(agent) else None,
        }
        return {"agent": agents.name(agent), "shown": shown, **self._readout.numbers()}

    def scene(self) -> dict[str, object]:
        """Returns the env's own picture, or the agent's, or else traces of its observations."""
        try:
            image = self._camera.picture()
        except UsageError as error:
            image, self._render_error = None, str(error)
        whose = "This is what the agent sees." if image and not self._camera.renders else ""
        note = " ".join(filter(None, [whose, self._render_error, self._readout.note]))
        scene = picture(image) if image else self._readout.traces()
        return scene | {"note": note, "is_rendered": self._camera.renders}
