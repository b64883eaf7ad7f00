import pytest

import ppo_jax as pj
from bench import unity_game
from bench.unity_dungeon import Dungeon
from ppo_jax.algo.groups.critic import EPOCHS
from tests.envs.adapters import unity_editor
from tests.training import small


class LateGroups(Dungeon):
    """Its agents are in no group at first, as if it registered them late."""

    def entry(self, agent, done=False, truncated=False):
        super().entry(agent, done, truncated)
        if len(self.returns) < 4 * len(self.corridors):
            self.entries["Prisoner?team=0"][-1] += unity_game.varint(14 << 3) + b"\0"  # the last value counts


def train(run, kind, **options):
    port = unity_editor.free_port()
    unity_editor.press_play(port, kind=kind)
    config = pj.Config(
        total_steps=18 * 512,
        env={"id": "unity:editor", "kwargs": {"port": port}},
        network={"hidden": [16]},
        ppo={"rollout_steps": 512, "minibatches": 4, "learning_rate": 0.01},
        export={"history": 0},
    )
    return pj.Trainer(None, config, run, allow_changes=True, **options).run()


def test_a_member_learns_to_fall_for_a_group_that_appears_late_and_a_resumed_run_expects(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("bench.unity_dungeon.PRICE_OF_A_FIGHT", 0.02)  # any price stops an own critic
    train(run := tmp_path / "run", LateGroups, stop_at_step=16 * 512)
    assert "A larger group of Prisoner has appeared" in capsys.readouterr().out
    assert (
        small.record(run)["group_room"] == {"Prisoner": 4} and "group_critic_loss" not in small.rows(run)[0]
    )
    steps = small.state(run)[count := "learners.Prisoner.group_critic.opt_state.count"]

    train(run, LateGroups)
    assert "has appeared" not in capsys.readouterr().out and small.state(run)[count] == steps + 2 * 4 * EPOCHS
    shipped = unity_editor.game("--model", run / "policy.unity.onnx", kind=Dungeon)
    assert unity_game.infer(shipped, shipped.options, episodes=20) == pytest.approx(1, abs=0.2)
