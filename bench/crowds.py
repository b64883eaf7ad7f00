"""Whether attention and a goal's hypernetwork learn what they should, over three seeds, and what they cost.

    python -m bench.crowds [entities] [goal] [cost]

Every score is that of a run's last exported model, on episodes that training never evaluated on.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from bench.features import SEEDS, Claim, evaluate, main, train
from envs import berries
from ppo_jax.export.runtime import Session
from ppo_jax.run.directory import RunDirectory

BERRIES, ERRAND = "envs/berries.yaml", "envs/errand.yaml"
FLAT, PLAIN = "network.entities=[]", "network.goal=[]"
EPISODES = 1000


def order_gaps(run: Path) -> tuple[float, float]:
    """Returns how far a model's action and its value move when slots are shuffled."""
    env, rng = berries.Berries(), np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(0), EPISODES)
    obs = jax.device_get(jax.vmap(lambda key: env.reset(key, {"fewest": 0, "most": env.slots})[1].obs)(keys))
    orders = [np.stack([rng.permutation(rows) for rows in obs["berries"]]) for _ in range(10)]
    model = Session(run / "policy.onnx")
    outputs = [model.run({"obs.picker": obs["picker"], "obs.berries": lists}) for lists in orders]
    action, value = (
        float(np.ptp([x[name] for x in outputs], axis=0).max()) for name in ("action_mean", "value")
    )
    return action, value


def entities(folder: Path) -> Iterator[Claim]:
    runs = train(folder / "attention", BERRIES)
    gaps = list(map(order_gaps, runs))
    yield Claim(
        "The most that the order moves an action, and a value",
        [f"{action:.1e}, {value:.1e}" for action, value in gaps],
        bool(np.max(gaps) <= 1e-5),
    )
    rivals = train(folder / "flat", BERRIES, FLAT), train(folder / "longer", BERRIES, FLAT, "total_steps=6e6")
    for fewest, most in ((1, 20), (21, 32)):
        words = f"env.params.fewest={fewest}", f"env.params.most={most}", "--episodes", EPISODES
        reports = [[evaluate(run, *words) for run in seed] for seed in zip(runs, *rivals, strict=True)]
        yield Claim(
            f"Return with {fewest} to {most} berries: attention, flattened, and that with 3 times the steps",
            [", ".join(f"{report['episode_return']:.1f}" for report in seed) for seed in reports],
            all(
                own["confidence_interval"][0] > other["confidence_interval"][1]
                for own, *others in reports
                for other in others
            ),
        )


def goal(folder: Path) -> Iterator[Claim]:
    own, plain = (
        [
            evaluate(run, "--episodes", EPISODES)["env/is_success"]
            for run in train(folder / name, ERRAND, *words)
        ]
        for name, words in (("hypernetwork", ()), ("plain", (PLAIN,)))
    )
    yield Claim(
        "Errands that end at the right place: with the hypernetwork, and with the goal as a plain input",
        [f"{a:.1%}, {b:.1%}" for a, b in zip(own, plain, strict=True)],
        min(own) >= 0.95,
    )


def microseconds_a_step(folder: Path, seed: int, config: str, *overrides: str) -> float:
    sizes = "total_steps=2e5", "env.num_envs=128", "ppo.rollout_steps=64", "ppo.minibatches=16"
    (run,) = train(folder, config, *sizes, "eval.enabled=false", *overrides, seeds=(seed,))
    timings = RunDirectory.open(run).record.last_start
    assert timings
    return 1e6 * timings.train_seconds / timings.steps


def cost(folder: Path) -> Iterator[Claim]:
    """Times whole iterations. A stage's time is what they take longer with it than without."""
    for name, config, without in (("Attention", BERRIES, FLAT), ("Hypernetwork", ERRAND, PLAIN)):
        variants = [(f"kernels={kernels}", *x) for kernels in ("xla", "native") for x in ((without,), ())]
        times = np.array(
            [
                [
                    microseconds_a_step(folder / f"{name}-{i}", seed, config, *x)
                    for i, x in enumerate(variants)
                ]
                for seed in SEEDS
            ]
        )
        in_xla, rest, native = times[:, 1] - times[:, 0], times[:, 2], times[:, 3] - times[:, 2]
        yield Claim(
            f"{name}: µs a step in XLA, in the native kernels, and for all else in those",
            [", ".join(f"{x:.1f}" for x in seed) for seed in zip(in_xla, native, rest, strict=True)],
            bool(np.median(native) < np.median(in_xla)),
        )


PARTS = {part.__name__: part for part in (entities, goal, cost)}

if __name__ == "__main__":
    sys.exit(main(PARTS, __doc__))
