import json

import numpy as np

from ppo_jax.__main__ import main
from tests.training import small


def trained_twice(folder, settings, env=None, stop=7):
    """An unbroken run, after checking that one which was stopped at that iteration ends the same."""
    whole, broken = folder / "whole", folder / "broken"
    small.train(whole, settings, env)
    config = small.config(**settings)
    small.train(broken, settings, env, stop_at_step=stop * config.env.num_envs * config.ppo.rollout_steps)
    assert small.steps(broken)[-1] < config.total_steps
    small.train(broken, settings, env)
    np.testing.assert_equal(small.state(broken), small.state(whole))
    for log in ("metrics.jsonl", "eval.jsonl"):
        assert small.rows(broken, log) == small.rows(whole, log)
    models = sorted(path.name for path in whole.glob("policy*.onnx"))
    assert models and all((whole / name).read_bytes() == (broken / name).read_bytes() for name in models)
    return whole


def reported(capsys, *words):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)
