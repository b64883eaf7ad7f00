from ppo_jax.diagnose.__main__ import main
from tests.inference.runs import tic_tac_toe  # noqa: F401


def test_another_opponent_is_not_taken_for_another_env(tic_tac_toe, capsys):  # noqa: F811
    assert main([str(tic_tac_toe), "--episodes", "2"]) == 0
    assert "depend on the opponent" in capsys.readouterr().err
