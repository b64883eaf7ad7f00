"""Each trainer on a workload. Every function here runs in a process of its own.

Each returns `steps_per_second`, `start_seconds` (tracing and compiling, without imports) and its peak
memory. With `patience`, it then also trains from scratch for at most that many seconds, and returns
`seconds_to_target`: training time until `EPISODES` sampled episodes average the workload's target.
"""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bench import workloads
from bench.common import peak_memory
from bench.workloads import MIXING, WIDE_CARTPOLE, Workload

EPISODES = 32

Figures = dict[str, Any]


def _check_every(work: Workload) -> int:
    """In iterations."""
    return max(16_384 // work.batch, 1)


def _use_cache(folder: str) -> None:
    import jax

    os.environ["XDG_CACHE_HOME"] = folder  # so a cold start builds the native kernels too
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def timed(advance: Callable[[int], object], batch: int, seconds: float) -> float:
    """Steps a second of `advance(iterations)`, which must have run once, in calls as long as possible."""
    count, done, began = 1, 0, time.perf_counter()
    while (spent := time.perf_counter() - began) < seconds:
        count = max(min(8 * count, int((seconds - spent) * done / spent) + 1), 1)
        advance(count)
        done += count
    return done * batch / spent


def _until_target(
    advance: Callable[[int], object], score: Callable[[], float], work: Workload, patience: float
) -> float | None:
    spent = 0.0
    while spent < patience:
        began = time.perf_counter()
        advance(_check_every(work))
        spent += time.perf_counter() - began
        if score() >= work.target:
            return spent
    return None


def ppo_jax(work: Workload, seconds: float, patience: float, cache: str) -> Figures:
    """Through the real `Trainer`. Unlike the peers', its time to the target includes its evaluations."""
    import ppo_jax as pj
    from ppo_jax.cli import benchmark

    _use_cache(cache)
    config = pj.Config(**work.settings())
    stopwatch, record = benchmark.time_training(config, seconds)
    figures = {
        "steps_per_second": stopwatch.steps_per_second(),
        "start_seconds": record["last_start"]["prepare_seconds"],
        "code_path": f"{record['kernels']}, {record['precision']}",
        **peak_memory(),
    }

    class Judge(pj.Callback):
        def on_evaluation(self, row: Mapping[str, Any]) -> Any:
            if row["episode_return"] >= work.target:
                figures.setdefault("seconds_to_target", row["elapsed_seconds"])
            return pj.STOP if "seconds_to_target" in figures or row["elapsed_seconds"] > patience else None

    if patience:
        every = _check_every(work) * work.batch
        config = benchmark.changed(
            config,
            total_steps=work.batch * 2**30,
            eval={"every_steps": every, "episodes": EPISODES, "confirm_episodes": 0, "sample": True},
            checkpoint={"keep_best": 0},
        )
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            pj.Trainer(None, config, folder, callbacks=[Judge()]).run()
    return figures


def _gymnax_env(name: str) -> Any:
    from gymnax.environments import spaces
    from gymnax.environments.classic_control import CartPole

    class WideCartPole(CartPole):
        def get_obs(self, *args: Any, **kwargs: Any) -> Any:
            return super().get_obs(*args, **kwargs) @ MIXING

        def observation_space(self, params: Any) -> Any:
            return spaces.Box(-np.inf, np.inf, MIXING.shape[1:])

    return WideCartPole() if name == WIDE_CARTPOLE else name


def rejax_algorithm(work: Workload) -> Any:
    from rejax import PPO

    return PPO.create(
        env=_gymnax_env(work.env),
        num_envs=work.envs,
        num_steps=work.rollout,
        num_epochs=workloads.EPOCHS,
        num_minibatches=work.minibatches,
        learning_rate=workloads.LEARNING_RATE,
        ent_coef=workloads.ENTROPY_COEF,
        max_grad_norm=0.5,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": work.hidden},
    )


def rejax(work: Workload, seconds: float, patience: float, cache: str) -> Figures:
    """Its own iteration in one jitted loop, with no evaluation or logging."""
    import jax
    from rejax.evaluate import evaluate

    _use_cache(cache)
    began = time.perf_counter()
    algo = rejax_algorithm(work)
    state = first = jax.jit(algo.init_state)(jax.random.PRNGKey(0))
    loop = jax.jit(lambda state, n: jax.lax.fori_loop(0, n, lambda _, s: algo.train_iteration(s), state))

    def advance(count: int) -> None:
        nonlocal state
        state = jax.block_until_ready(loop(state, np.int32(count)))

    advance(0)
    figures: Figures = {"start_seconds": time.perf_counter() - began}
    advance(1)
    advance(1)  # its first state is weakly typed, so this may compile again
    figures |= {"steps_per_second": timed(advance, work.batch, seconds), **peak_memory()}
    if patience:
        state, limit = first, algo.env_params.max_steps_in_episode
        play = jax.jit(
            lambda s: evaluate(
                algo.make_act(s), jax.random.PRNGKey(1), algo.env, algo.env_params, EPISODES, limit
            )
        )
        figures["seconds_to_target"] = _until_target(advance, lambda: play(state)[1].mean(), work, patience)
    return figures


def sb3(work: Workload, seconds: float, patience: float, cache: str, vec_env: Any = None) -> Figures:
    """On `vec_env`, or else on Gymnasium's envs in one process, its fastest way for envs this cheap."""
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    def make_env() -> Any:
        if work.env != WIDE_CARTPOLE:
            return gymnasium.make(work.env)
        space = gymnasium.spaces.Box(-np.inf, np.inf, MIXING.shape[1:])
        return gymnasium.wrappers.TransformObservation(
            gymnasium.make("CartPole-v1"), lambda x: x @ MIXING, space
        )

    def make_model() -> Any:
        return PPO(
            "MlpPolicy",
            vec_env or make_vec_env(make_env, work.envs),
            learning_rate=workloads.LEARNING_RATE,
            n_steps=work.rollout,
            batch_size=work.batch // work.minibatches,
            n_epochs=workloads.EPOCHS,
            ent_coef=workloads.ENTROPY_COEF,
            policy_kwargs={"net_arch": list(work.hidden)},
            seed=0,
        )

    def advance(count: int) -> None:
        model.learn(count * work.batch, reset_num_timesteps=False)

    def score() -> Any:
        return evaluate_policy(model, make_vec_env(make_env, EPISODES), EPISODES, deterministic=False)[0]

    began = time.perf_counter()
    model = make_model()
    figures: Figures = {"start_seconds": time.perf_counter() - began}
    advance(1)
    figures |= {"steps_per_second": timed(advance, work.batch, seconds), **peak_memory()}
    if patience:
        model = make_model()
        figures["seconds_to_target"] = _until_target(advance, score, work, patience)
    return figures


def rollout_share(work: Workload, cache: str) -> float:
    """The part of ppo_jax's iteration that collects, from timing the collector alone beside the whole."""
    import jax

    import ppo_jax as pj
    from ppo_jax.envs.jax_env import JaxEnv
    from ppo_jax.envs.opener import ForTraining, open_env
    from ppo_jax.training.build import build_training, make_program
    from ppo_jax.training.builder import prepare_run
    from ppo_jax.training.plan import RunPlan
    from ppo_jax.training.programs.base import run_compile_jobs
    from ppo_jax.utils import devices

    _use_cache(cache)
    devices.prepare()
    config = pj.Config(**work.settings(), total_steps=work.batch * 2**30, eval={"enabled": False})
    env, plan = open_env(config.env, ForTraining(config)), RunPlan(config)
    assert isinstance(env, JaxEnv)
    setup = build_training(env, plan)
    program, ppo, traced = make_program(setup), setup.ppo, setup.traced
    run_compile_jobs(program.compile_jobs(needs_init=True))
    program.load([prepare_run(setup, program, plan)])
    state = jax.jit(lambda: ppo.init_with_envs(env.for_training, jax.numpy.uint32(0), traced))()
    carry = state, jax.jit(lambda state: ppo.collect(env.for_training, state, traced))(state)[1]

    def again(_: Any, carry: Any) -> Any:
        return ppo.collect(env.for_training, carry[0]._replace(iteration=carry[0].iteration + 1), traced)

    collect = jax.jit(lambda carry, count: jax.lax.fori_loop(0, count, again, carry))
    speeds = []
    for advance in (lambda count: collect(carry, count), program.advance):
        jax.block_until_ready(advance(1))
        speeds.append(timed(lambda count, go=advance: jax.block_until_ready(go(count)), work.batch, 1.0))  # type: ignore[misc]
    return speeds[1] / speeds[0]


def arithmetic_limit() -> float:
    """FLOP/s of one large matrix product, in float32 on a CPU and bfloat16 elsewhere."""
    import jax
    import jax.numpy as jnp

    size, dtype = (2048, jnp.float32) if jax.default_backend() == "cpu" else (8192, jnp.bfloat16)
    x, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.matmul)
    return product_rate(lambda: product(x, x).block_until_ready(), size)


def product_rate(multiply: Callable[[], object], size: int) -> float:
    """FLOP/s in the fastest of some products of two square matrices."""
    seconds = []
    for _ in range(12):
        began = time.perf_counter()
        multiply()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


CONTENDERS = {"ppo_jax": ppo_jax, "rejax": rejax, "stable_baselines3": sb3}
