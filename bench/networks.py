"""The native kernels on images, on memory and with AVX2, beside XLA and Stable-Baselines3.

    python -m bench.networks [CASE ...] [--rounds 3] [--seconds 8]

The trainers take turns, each in a fresh process. It needs the atari and gymnax extras, and sb3-contrib.
"""

import argparse
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from bench import common, contenders, workloads
from bench.contenders import Figures
from bench.workloads import WORKLOADS, Workload

# The multiply-adds of the Nature network's layers and heads, for four frames of 84 x 84 and six actions.
_NATURE = 20 * 20 * 32 * 256, 9 * 9 * 64 * 512, 7 * 7 * 64 * 576, 3136 * 512, 512 * 7
# An epoch takes no gradient of the image. The critic's pass over the rollout is part of the update.
_PONG_UPDATE_FLOPS = 2 * (sum(_NATURE) + 4 * (3 * sum(_NATURE) - _NATURE[0]))
_PONG_BATCH = 8 * 128


@dataclass(frozen=True)
class Case:
    """A config, the peers that do the same work, and the targets.

    Attributes:
        words: As on the command line, or else the settings are those of `work`.
        times: By peer, the least ratio of our speed to its own.
        share: The least share of the arithmetic limit: in the update for Pong, and otherwise overall.
    """

    words: tuple[str, ...] = ()
    work: Workload | None = None
    times: dict[str, float] = field(default_factory=dict)
    share: float | None = None
    avx2: bool = False


def _pong(*words: str) -> Case:
    return Case(("atari_pong", "network.hidden=[]", *words), times={"SB3": 2}, share=0.65)


def _minatar(cnn: str) -> Case:
    network = f"network={{cnn: {cnn}, hidden: [128, 64], activation: relu, shared: true}}"
    ppo = "ppo={rollout_steps: 64, minibatches: 8, epochs: 3, normalize_obs: false}"
    return Case(("minatar_breakout", "env.num_envs=128", network, ppo), times={"XLA": 3})


CASES = {
    "pong": _pong(),
    "pong_vector": _pong("env.id=ale-vector:Pong"),
    "minatar_small": _minatar("small"),
    "minatar_resnet": _minatar("resnet"),
    "gru": Case(work=Workload(1024, 64, cell="gru"), times={"XLA": 1.7, "RecurrentPPO": 10}, share=0.6),
    "lstm": Case(work=Workload(1024, 64, cell="lstm"), times={"XLA": 1.7, "RecurrentPPO": 10}, share=0.6),
    "mingru": Case(work=Workload(1024, 64, cell="mingru"), times={"XLA": 1}),
    "cpu_avx2": Case(work=WORKLOADS["cpu"], share=0.7, avx2=True),
    "cpu_wide_avx2": Case(work=WORKLOADS["cpu_wide"], share=0.85, avx2=True),
}


def ppo_jax(case: Case, seconds: float, kernels: str = "native") -> Figures:
    """Through the real `Trainer`. With host envs it also times the compiled update by itself."""
    import jax

    import ppo_jax as pj
    from ppo_jax.backends.native import build
    from ppo_jax.cli import benchmark
    from ppo_jax.training.programs.base import TrainingSetup

    updates, compile_program = list[float](), TrainingSetup.compile

    def compile_timed(setup: TrainingSetup, lowered: Any, check_memory: bool = False) -> Any:
        program = compile_program(setup, lowered, check_memory)

        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            results = jax.block_until_ready(program(*arguments))
            updates.append(time.perf_counter() - began)
            return results

        return timed if check_memory and not setup.env.info.traceable else program

    config = pj.Config(**case.work.settings()) if case.work else pj.load_config(case.words[0], case.words[1:])
    config = benchmark.changed(config, kernels=kernels, logging={"every_iterations": 1})
    builds = [isa for isa in build.INSTRUCTION_SETS if isa.name == "avx2" or not case.avx2]
    with (
        mock.patch.object(TrainingSetup, "compile", compile_timed),
        mock.patch.object(build, "INSTRUCTION_SETS", builds),
    ):
        stopwatch = benchmark.time_training(config, seconds)[0]
    figures = {"steps_per_second": stopwatch.steps_per_second(), **common.peak_memory()}
    if updates:
        figures["flops"] = _PONG_UPDATE_FLOPS * _PONG_BATCH / statistics.mean(updates[1:])
    elif case.work:
        figures["flops"] = case.work.flops_per_step() * stopwatch.steps_per_second()
    return figures


def xla(case: Case, seconds: float) -> Figures:
    return ppo_jax(case, seconds, "xla")


def _time_peer(model: Any, batch: int, seconds: float) -> Figures:
    def advance(count: int) -> None:
        model.learn(count * batch, reset_num_timesteps=False)

    advance(1)
    return {"steps_per_second": contenders.timed(advance, batch, seconds), **common.peak_memory()}


def sb3_pong(case: Case, seconds: float) -> Figures:
    """As RL Zoo sets it up."""
    import ale_py  # noqa: F401  # registers the games
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    envs = VecFrameStack(make_atari_env("PongNoFrameskip-v4", 8, seed=0), 4)
    settings: dict[str, Any] = {"learning_rate": 2.5e-4, "clip_range": 0.1, "ent_coef": 0.01}
    model = PPO("CnnPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, **settings)
    return _time_peer(model, _PONG_BATCH, seconds)


def recurrent_ppo(case: Case, seconds: float) -> Figures:
    """It has only an LSTM, which comes before the dense layers, and takes whole rollouts as sequences."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    work = case.work
    assert work
    model = RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env(work.env, work.envs),
        n_steps=work.rollout,
        batch_size=work.batch // work.minibatches,
        n_epochs=workloads.EPOCHS,
        policy_kwargs={"net_arch": list(work.hidden), "lstm_hidden_size": workloads.MEMORY_SIZE},
    )
    return _time_peer(model, work.batch, seconds)


PEERS: dict[str, Callable[[Case, float], Figures]] = {
    "XLA": xla,
    "SB3": sb3_pong,
    "RecurrentPPO": recurrent_ppo,
}


def blas_limit() -> float:
    """FLOP/s of one large matrix product in numpy, whose OpenBLAS can be held to AVX2. XLA's cannot."""
    import numpy as np

    x = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    return contenders.product_rate(lambda: x @ x, len(x))


def measure(name: str, rounds: int, seconds: float) -> tuple[dict[str, list[Figures]], float]:
    """Returns each trainer's figures by round, and the best timing of the limit between the rounds."""
    case, limit = CASES[name], 0.0
    trainers = {"ppo_jax": ppo_jax} | {peer: PEERS[peer] for peer in case.times}
    results: dict[str, list[Figures]] = {trainer: [] for trainer in trainers}
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2"
    with mock.patch.dict(
        os.environ, {"OPENBLAS_CORETYPE": "Haswell", "XLA_FLAGS": flags} if case.avx2 else {}
    ):
        for _ in range(rounds):
            limit = max(
                limit, common.in_fresh_process(blas_limit if case.avx2 else contenders.arithmetic_limit)
            )
            for trainer, run in trainers.items():
                results[trainer].append(common.in_fresh_process(run, case, seconds))
                print(
                    f"{name}, {trainer}: {results[trainer][-1]['steps_per_second']:,.0f} steps/s", flush=True
                )
    return results, limit


def summarize(
    name: str, results: dict[str, list[Figures]], limit: float
) -> tuple[list[list[str]], list[str]]:
    """Returns a case's rows of the table, and a sentence for each target that it misses."""
    case, rows, misses = CASES[name], [], []
    speeds = {
        trainer: common.spread([x["steps_per_second"] for x in runs]) for trainer, runs in results.items()
    }
    for trainer, runs in results.items():
        ratio, share = speeds["ppo_jax"]["median"] / speeds[trainer]["median"], None
        if "flops" in runs[0]:
            share = statistics.median(x["flops"] for x in runs) / limit
        if ratio < case.times.get(trainer, 0):
            misses.append(f"{name} is {ratio:.2f} times {trainer}; the target is {case.times[trainer]:g}.")
        if trainer == "ppo_jax" and share and case.share and share < case.share:
            misses.append(f"{name} reaches {share:.0%} of the limit; the target is {case.share:.0%}.")
        rows.append(
            [
                f"`{name}`",
                trainer,
                "{median:,.0f} ({low:,.0f} to {high:,.0f})".format(**speeds[trainer]),
                "" if trainer == "ppo_jax" else f"{ratio:.2f}",
                f"{share:.0%} of {limit / 1e9:,.0f}" if share else "",
                f"{min(x['host_mib'] for x in runs):,} MiB",
            ]
        )
    return rows, misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="of training in each round")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"There is no case {min(unknown)}. The choices are: {', '.join(CASES)}.")
    if not all(map(importlib.util.find_spec, ("sb3_contrib", "ale_py", "gymnax"))):
        parser.error('A package is missing. Run: pip install ".[atari,gymnax]" sb3-contrib')
    os.environ["JAX_PLATFORMS"], os.environ["CUDA_VISIBLE_DEVICES"] = "cpu", ""
    machine, report, rows, misses = common.machine(), {}, [], []
    for name in args.cases or CASES:
        results, limit = measure(name, args.rounds, args.seconds)
        report[name] = {"flops_limit": limit, "trainers": results}
        its_rows, its_misses = summarize(name, results, limit)
        rows += its_rows
        misses += its_misses
    print(f"\n{machine['device']}, {machine['processor']}\n")
    print(
        common.table(
            ["case", "trainer", "steps/s", "our ratio", "of the limit in GFLOP/s", "peak memory"], rows
        )
    )
    common.write_json(common.RESULTS / "networks.json", {"machine": machine, "cases": report})
    for sentence in misses:
        print(f"MISSED: {sentence}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
