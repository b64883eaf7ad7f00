"""`${NAME}` in a setting is read from the environment."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppo_jax as pj
from ppo_jax.utils import variables


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, text in {"SEVEN": "7", "KEY": "${SEVEN} #1", "FOLDER": "/data"}.items():
        monkeypatch.setenv(name, text)
    monkeypatch.delenv("UNSET", raising=False)


def test_arguments_keep_their_variables_and_other_settings_get_the_values(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "seed: ${SEVEN}\n"
        "env:\n  id: ${FOLDER}/sim.py:Sim\n  kwargs:\n    key: ${UNSET}\n"
        "  wrappers:\n  - ${FOLDER}/w.py:W:\n      key: ${KEY}\n"
        "losses:\n  a:Loss:\n    weight: ${SEVEN}\n    key: ${KEY}\n"
        "checkpoint:\n  mirror: ${FOLDER}/a\n"
    )
    config = pj.load_config(path, ["ppo.epochs=${SEVEN}", "eval.behavior=${KEY}", "env.params.key=${KEY}"])
    assert (config.seed, config.ppo.epochs, config.eval.behavior) == (7, 7, "${SEVEN} #1")
    assert (config.env.id, config.env.wrappers) == ("/data/sim.py:Sim", [{"/data/w.py:W": {"key": "${KEY}"}}])
    assert (config.env.kwargs, config.env.params) == ({"key": "${UNSET}"}, {"key": "${KEY}"})
    assert (config.losses["loss"]["weight"], config.losses["loss"]["key"]) == (7, "${KEY}")
    assert (config.checkpoint.mirror, config.checkpoint.mirror_url()) == ("${FOLDER}/a", "/data/a")


def test_a_variables_text_is_not_read_again_or_converted():
    written = {"a": ["${SEVEN}", 7, "$SEVEN $${SEVEN} ${KEY}"]}
    assert variables.expanded(written, "x") == {"a": ["7", 7, "$SEVEN ${SEVEN} ${SEVEN} #1"]}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("${UNSET}", r"line 2: seed needs the environment variable UNSET.*write \$\$\{UNSET\}"),
        ("${oc.env:SEVEN}", r"line 2: seed has '\$\{oc.env:SEVEN\}', which is not a variable"),
        ("${SEVEN", "not a variable"),
    ],
)
def test_a_mistake_is_named(tmp_path, value, message):
    (path := tmp_path / "c.yaml").write_text(f"total_steps: 1\nseed: {value}\n")
    with pytest.raises(pj.UsageError, match=message):
        pj.load_config(path)


@given(st.lists(st.sampled_from(["$", "{", "}", "${", "KEY", "\\1", " "])).map("".join))
def test_escaped_text_comes_back_as_it_was(text):
    assert variables.expanded(variables.escaped(text), "x") == text
    assert not variables.names_in(variables.escaped(text))
