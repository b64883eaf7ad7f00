"""The suite: its envs, budgets and reference scores, and what is set aside from tuning."""

from dataclasses import dataclass, field
from typing import Any

TUNING_SEEDS = (100, 101, 102, 103, 104)
REPORTED_SEEDS = (0, 1, 2, 3, 4)  # nothing may be chosen on these


@dataclass(frozen=True)
class Task:
    """An env at a budget. A score is normalized so that `random` is 0 and `reference` is 1.

    Attributes:
        random: The mean return of uniformly random actions.
        reference: A published score, or else the highest return that the env allows.
        target: What the mean over seeds should reach, if anything.
        seeds: How many a result takes.
        is_held_out: Nothing may be chosen on it, so it runs only with the reported seeds.
    """

    name: str
    family: str
    env: str
    steps: int
    random: float
    reference: float
    target: float | None = None
    num_envs: int | None = None
    has_memory: bool = False
    seeds: int = 3
    episodes: int = 100
    is_held_out: bool = field(default=False, kw_only=True)

    @property
    def trains_together(self) -> bool:
        """Whether its seeds share one program. That pays where compiling takes about as long as a run."""
        return self.family in ("classic", "bsuite")

    def overrides(self) -> list[str]:
        """Returns all that the trainer is told."""
        envs, memory = [f"env.num_envs={self.num_envs}"], ["network.memory={}"]
        return [
            f"env.id={self.env}",
            f"total_steps={self.steps}",
            *envs * bool(self.num_envs),
            *memory * self.has_memory,
        ]

    def normalized(self, score: float) -> float:
        return (score - self.random) / (self.reference - self.random)


M, K = 1_000_000, 1000
_ENV_COUNTS = (16, 256, 4096)


def _classic(env: str, steps: int, random: float, rl_zoo: float) -> list[Task]:
    """With 4,096 envs the budget is 4M, which is still only 977 steps of each."""
    name = env.partition("-")[0]
    return [
        Task(f"{name}-{n}", "classic", env, 4 * M if n == 4096 else steps, random, rl_zoo, rl_zoo, n, seeds=5)
        for n in _ENV_COUNTS
    ]


def _minatar(game: str, random: float, target: float) -> Task:
    return Task(game, "minatar", f"gymnax:{game}-MinAtar", 10 * M, random, target, target)


def _popgym(name: str, random: float, reference: float, target: float | None = None) -> Task:
    env, is_held_out = f"popgym.envs:{name}", target is None
    return Task(name, "popgym", env, 2 * M, random, reference, target, None, True, is_held_out=is_held_out)


def _mujoco(name: str, random: float, reference: float, steps: int = M) -> Task:
    return Task(name, "mujoco", f"{name}-v4", steps, random, reference, reference, episodes=20)


def _gymnax(name: str, family: str, steps: int, random: float, best: float, **more: Any) -> list[Task]:
    env = f"gymnax:{name}-{family}"
    return [Task(f"{name}-{n}", family, env, steps, random, best, num_envs=n, **more) for n in _ENV_COUNTS]


_SPREAD, _REFERENCE = (f"mpe2.{name}:parallel_env" for name in ("simple_spread_v4", "simple_reference_v3"))

TASKS = (
    *_classic("CartPole-v1", 2 * M, 22, 500),
    *_classic("Pendulum-v1", 2 * M, -1227, -172),
    *_classic("Acrobot-v1", 4 * M, -499.5, -73.5),
    *_classic("MountainCar-v0", 4 * M, -200, -110.4),
    *_classic("MountainCarContinuous-v0", 4 * M, -33.3, 88.3),
    _minatar("Asterix", 0.4, 25),
    _minatar("Breakout", 0.4, 75),
    _minatar("Freeway", 0.4, 60),
    _minatar("SpaceInvaders", 4.4, 150),
    Task("Catch", "bsuite", "gymnax:Catch-bsuite", 200 * K, -0.6, 1),
    Task("DeepSea", "bsuite", "gymnax:DeepSea-bsuite", 500 * K, 0, 0.99),
    *_gymnax("FourRooms", "misc", 2 * M, 0.46, 1, episodes=1000),
    _popgym("RepeatPreviousEasy", -0.5, 1, 0.95),
    _popgym("RepeatFirstEasy", -0.5, 1, 0.95),
    _popgym("NoisyPositionOnlyCartPoleEasy", 0.12, 0.995, 0.95),
    Task("LunarLander", "box2d", "LunarLander-v3", M, -192, 242),
    Task("BipedalWalker", "box2d", "BipedalWalker-v3", M, -99, 288, episodes=20),
    _mujoco("Hopper", 18, 2410),
    _mujoco("Walker2d", 3, 3479),
    _mujoco("HalfCheetah", -280, 5819),
    _mujoco("Ant", -45, 1327),
    _mujoco("Swimmer", 1, 282),
    _mujoco("Humanoid", 121, 5400, 10 * M),
    *(
        Task(f"simple_spread-{steps // K}k", "mpe2", _SPREAD, steps, -26.7, 0, -26.7, episodes=400)
        for steps in (30 * K, 100 * K, 300 * K)
    ),
    Task("Forager", "examples", "envs/forager.py:Forager", M, 0, 23.3),
    Task("Recall", "examples", "envs/recall.py:Recall", 200 * K, 0.25, 1, has_memory=True),
    # A third of the envs, on which nothing was chosen.
    *_gymnax("UmbrellaChain", "bsuite", M, 0, 1, episodes=20 * K, is_held_out=True),  # its rewards are noisy
    *_gymnax("MemoryChain", "bsuite", M, 0, 1, has_memory=True, is_held_out=True),
    *_gymnax("Reacher", "misc", 2 * M, 16.7, 100, is_held_out=True),
    Task("Taxi", "toy_text", "Taxi-v4", 300 * K, -775, 7.93, episodes=1000, is_held_out=True),
    Task("Pong", "misc", "gymnax:Pong-misc", 500 * K, 82, 1000, is_held_out=True),
    _popgym("CountRecallEasy", -0.93, 0.51),
    _popgym("PositionOnlyPendulumEasy", 0.26, 1),
    Task("LunarLanderContinuous", "box2d", "LunarLanderContinuous-v3", M, -213, 270, is_held_out=True),
    Task("InvertedDoublePendulum", "mujoco", "InvertedDoublePendulum-v4", M, 58, 9360, is_held_out=True),
    Task("Reacher", "mujoco", "Reacher-v4", M, -43.4, 0, is_held_out=True),
    Task("Pusher", "mujoco", "Pusher-v5", M, -149, 0, is_held_out=True),
    Task("simple_reference", "mpe2", _REFERENCE, 300 * K, -28.9, 0, episodes=400, is_held_out=True),
    Task("TorchReach", "examples", "envs/torch_reach.py:Reach", 500 * K, 5.3, 50, is_held_out=True),
)
