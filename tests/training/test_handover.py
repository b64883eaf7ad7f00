"""The model that a run hands over acts in the better way, and everything reports the same test score."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Discrete

import ppo_jax as pj
from export.python import play
from ppo_jax.__main__ import main
from ppo_jax.config.schema import EvalConfig
from ppo_jax.envs.host.buffers import AgentBuffers, BufferLayout
from ppo_jax.envs.host.episodes import EpisodeStats
from ppo_jax.envs.info import EnvInfo
from ppo_jax.envs.multi_agent import Roster
from ppo_jax.run import index
from ppo_jax.run.scoring import Objective, round_episodes
from ppo_jax.spaces import BehaviorSpec
from ppo_jax.training.programs.host.episodes import TrainingEpisodes
from ppo_jax.utils import interrupts
from ppo_jax.watch.models import ModelIndex
from tests.conftest import made_once
from tests.export.test_consumers import in_javascript, needs_node
from tests.training import fake, small
from tests.training.small import BATCH

ENVS = "bench/chance_envs.py"
AUTO = {"eval": {"sample": "auto", "episodes": 10, "confirm_episodes": 40}, "export": {"history": 24}}


def switchback(name, **env):
    settings = {"total_steps": 4 * BATCH, "eval": AUTO["eval"], "ppo": {"learning_rate": 1e-3}}
    return settings | {"env": {"id": f"{ENVS}:{name}", "max_episode_steps": 60, **env}}


@pytest.fixture(scope="module")
def stochastic(shared_folder):
    return made_once(shared_folder / "switchback", settings=switchback("Switchback"))


def said(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_policy_that_needs_sampling_plays_well_by_default(stochastic, tmp_path, capsys):
    (row,) = small.rows(stochastic, "eval.jsonl")
    assert (row["sampled"], row["most_likely_return"], row["test_episodes"]) == (1, -60, 40)
    default = said(capsys, "evaluate", stochastic)
    assert default["sample"] and row["test_low"] - 2 < default["episode_return"] < row["test_high"] + 2 < 0
    assert said(capsys, "evaluate", stochastic, "--no-sample", "--episodes=2")["episode_return"] == -60
    assert main(["record", str(stochastic), "--episodes=5", f"-o{tmp_path}/demos.npz"]) == 0
    assert set(np.load(tmp_path / "demos.npz")["action"]) == {0, 1}

    policy, obs = pj.load_policy(stochastic), np.zeros((64, 1), np.float32)
    assert set(policy(obs)) == {0, 1} and len(set(policy(obs, sample=False))) == 1
    for sample, count in ((None, 2), (False, 1)):
        theirs = play.Policy(stochastic / "policy.onnx", sample)
        assert len({int(theirs.act(x, policy.action_space)) for x in obs}) == count


@needs_node
def test_javascript_samples_by_default(stochastic):
    body = """
for (const options of [undefined, { sample: false }]) {
  const [policy, seen] = [await Policy.load(readFileSync(given[0]), options), new Set()];
  for (let i = 0; i < 64; i++) seen.add((await policy.act({ obs: [0] })).action);
  answers.push(seen.size);
}"""
    assert in_javascript(body, stochastic / "policy.onnx") == [2, 1]


@pytest.mark.parametrize(("flags", "count"), [([], 2), (["--no-sample"], 1)])
def test_the_engines_models_act_in_that_way_too(stochastic, tmp_path, flags, count):
    obs = np.zeros((256, 1), np.float32)
    feeds = {
        "unity": ("discrete_actions", {"obs_0": obs, "action_masks": np.ones((256, 2), np.float32)}),
        "godot": ("output", {"obs": obs, "state_ins": np.ones(256, np.float32)}),
    }
    for profile, (output, feed) in feeds.items():
        model = tmp_path / f"{profile}.onnx"
        assert main(["export", str(stochastic), "--profile", profile, "-o", str(model), *flags]) == 0
        session = onnxruntime.InferenceSession(model)
        (result,) = session.run([output], feed)
        assert len(np.unique(result if profile == "unity" else result.argmax(1))) == count
        metadata = session.get_modelmeta().custom_metadata_map
        assert (metadata["sample"], "score" in metadata) == (json.dumps(not flags), not flags)
    assert main(["export", str(stochastic), "--no-sample"]) == 2


@pytest.mark.parametrize("name", ["Lottery", "HostLottery"])
def test_each_round_has_the_episodes_that_evaluate_plays_from_its_seed(tmp_path, capsys, name):
    env = {"id": f"{ENVS}:{name}", "max_episode_steps": 1, "workers": 0}
    settings = {
        "env": env,
        "total_steps": BATCH,
        "eval": {"sample": False, "episodes": 16, "confirm_episodes": 100},
    }
    result, (row,) = small.train(tmp_path, settings), small.rows(tmp_path, "eval.jsonl")
    first, rest, test = (
        said(capsys, "evaluate", tmp_path, f"--seed={seed}", f"--episodes={count}")["episode_return"]
        for seed, count in ((0, 16), (16, 84), (100, 100))
    )
    assert (row["episode_return"], result.score) == pytest.approx((first, test))
    assert row["confirmed_score"] == pytest.approx(0.16 * first + 0.84 * rest)


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_host_env_finds_it_too_or_keeps_to_what_it_has_measured(tmp_path, exclusive):
    env = {"exclusive": True, "num_envs": 1} if exclusive else {"workers": 0}
    settings = switchback("HostSwitchback", **env)
    settings["ppo"]["rollout_steps"] = 256 if exclusive else 32
    result, (row,) = small.train(tmp_path, settings), small.rows(tmp_path, "eval.jsonl")
    assert row.get("most_likely_return") == (None if exclusive else -60)
    assert pj.load_policy(result.model).sample and result.test.sampled and result.test.mean > -20


def test_a_game_is_scored_by_halves_and_its_model_samples(unity_run):
    row, policy = small.rows(unity_run, "eval.jsonl")[-1], pj.load_policy(unity_run)
    assert policy.sample and json.loads(policy.metadata["score"])["episodes"] == row["test_episodes"] == 50
    assert row["test_score"] != row["confirmed_score"] and "most_likely_return" not in row


@pytest.mark.parametrize("lockstep", [True, False])
def test_the_halves_share_no_episode_and_in_a_game_no_match(lockstep):
    """Two agents play 40 episodes of one step. The return names the step, and the agent in its last digit."""
    spec = BehaviorSpec(Discrete(2), Discrete(2))
    buffers = AgentBuffers(BufferLayout(spec, 2))
    buffers.decides[:] = buffers.done[:] = True
    info = EnvInfo("pair", {"agent": Roster(spec, 1)}, lockstep=lockstep)
    env = SimpleNamespace(info=info, buffers={"agent": buffers}, max_slots=lambda _: 2, episode_metrics=[])
    episodes = TrainingEpisodes(env, EvalConfig(episodes=12, confirm_episodes=6))
    for step in range(40):
        episodes.begin_rollout(0)
        episodes.begin(None)
        buffers.score[:] = [10 * step, 10 * step + 1]
        episodes.end()
    first, confirm, test = (set(episodes.scores(x)["agent"].returns) for x in ("first", "confirm", "test"))
    assert len(confirm) == len(test) == 6 and confirm | test == first and min(first) == 340
    assert {x % 10 for x in test} == {0, 1}
    assert {x // 10 for x in confirm}.isdisjoint(x // 10 for x in test) == (not lockstep)


def test_a_score_from_too_few_episodes_ranks_last_however_high_it_is():
    scores = {1: (9, True), 2: (5, False), 3: (8, True), 4: (4, False)}
    entries = [
        SimpleNamespace(step=step, score=score, is_provisional=is_provisional, objective=Objective())
        for step, (score, is_provisional) in scores.items()
    ]
    assert [entry.step for entry in index.ranked(entries)] == [2, 4, 3, 1]


class Chance:
    """Scores for the fake program: -1 for the most likely actions, and for sampling a peak at 16."""

    def __init__(self):
        self.stop_in, self.trainer = None, None

    def __call__(self, program, which, sampled):
        if self.stop_in == (program.iteration, which):
            self.stop_in = None
            self.trainer.stop()
        interrupts.check()
        seed, count = round_episodes(small.config(**AUTO).eval, which)
        returns = np.random.default_rng([program.iteration, seed]).normal(size=count)
        returns += 100 - abs(program.iteration - 16) if sampled and program.iteration > 4 else -1
        return [{"agent": EpisodeStats(returns, np.ones(count), {})}]

    def train(self, run, settings=AUTO, **options):
        self.trainer = fake.Trainer(None, small.config(**settings), run, **options)
        return self.trainer.run()


@pytest.fixture
def chance(monkeypatch):
    scores = Chance()
    monkeypatch.setattr(fake.Program, "evaluate", lambda *args: scores(*args))
    return scores


def test_every_report_gives_the_test_and_not_the_score_that_chose(tmp_path, chance, capsys):
    result = chance.train(tmp_path)
    returns = 100 + np.random.default_rng([16, 40]).normal(size=40)
    mean, reach = returns.mean(), 2.0227 * returns.std(ddof=1) / 40**0.5
    best = result.best_test
    assert (result.best_step, best.episodes, best.sampled) == (16 * BATCH, 40, True)
    assert (best.mean, *best.interval) == pytest.approx((mean, mean - reach, mean + reach))
    assert (
        result.score
        == result.test.mean
        == pytest.approx(92 + np.random.default_rng([24, 40]).normal(size=40).mean())
    )

    words = (
        f"  best      {mean:.5g} (95% interval {mean - reach:.5g} to {mean + reach:.5g}) in 40 test episodes"
    )
    summary = capsys.readouterr().out
    assert (
        f"{words}, with sampled actions, at step 4,096" in summary
        and f"last      {result.score:.5g}" in summary
    )
    assert main(["status", str(tmp_path)]) == 0 and words in capsys.readouterr().out
    stored = {"mean": best.mean, "interval": list(best.interval), "episodes": 40, "sampled": True}
    (entry,) = (x for x in said(capsys, "status", tmp_path)["checkpoints"] if "best" in x["marks"])
    assert (entry["score"], entry["test"]) == (best.mean, stored)
    metadata = pj.load_policy(tmp_path / "exports/agent/best.onnx").metadata
    assert json.loads(metadata["score"]) == {"metric": "episode_return", **stored}
    shown = ModelIndex(str(tmp_path), None).describe(16 * BATCH)
    assert (shown["score"], shown["test"]) == (best.mean, {"episodes": 40, "interval": list(best.interval)})
    ways = [pj.load_policy(tmp_path, step * BATCH).metadata.get("sample") for step in (3, 4, 5, 8, 18)]
    assert ways == [None, "false", "false", "true", "true"]

    checkpoint = index.Checkpoint.open(tmp_path / "checkpoints" / str(16 * BATCH)).in_task("another")
    assert not (
        checkpoint.record.test or checkpoint.record.behavior_tests or checkpoint.record.standing.leaders
    )


def test_a_run_that_is_stopped_in_any_round_ends_as_an_unbroken_one(tmp_path, chance):
    unbroken = chance.train(tmp_path / "unbroken")
    for stop in [(8, "first"), (12, "confirm"), (16, "test"), (24, "test")]:
        chance.stop_in = stop
        assert chance.train(tmp_path / "run").step == stop[0] * BATCH
    result = chance.train(tmp_path / "run")
    small.assert_same(tmp_path / "run", tmp_path / "unbroken")
    assert (result.test, result.best_test) == (unbroken.test, unbroken.best_test)
    assert small.contents(tmp_path / "run/exports") == small.contents(tmp_path / "unbroken/exports")


def test_a_run_of_the_release_goes_on_as_it_did_until_it_is_told_otherwise(fake_run, tmp_path):
    for path in [fake_run / "run.json", *fake_run.glob(f"checkpoints/*/{index.RECORD}")]:
        record = {key: x for key, x in json.loads(path.read_text()).items() if "test" not in key}
        del record["settings"]["eval"]["confirm_episodes"]
        if path.name == index.RECORD:
            del record["sample"], record["standing"]["leaders"]
            (path.parent / index.CHECKSUMS).unlink()
        path.write_text(json.dumps(record))
        if path.name == index.RECORD:
            index.write_checksums(path.parent)
    changed = shutil.copytree(fake_run, tmp_path / "changed")
    result = fake.train(fake_run)
    assert (result.score, result.test, result.best_step) == (92, None, 16 * BATCH)
    assert not {"sample", "score"} & pj.load_policy(fake_run).metadata.keys()
    result = fake.train(changed, {"eval": {"sample": "auto", "confirm_episodes": 1}}, allow_changes=True)
    assert result.best_test.mean == 100 and pj.load_policy(changed).metadata["sample"] == "false"
