from types import SimpleNamespace

import numpy as np
import pytest

from ppo_jax import UsageError
from ppo_jax.envs.params import resolve_params

ENV = SimpleNamespace(default_params={"mass": 1.0, "lives": 3, "windy": False, "goal": np.zeros(2)})


def test_given_values_take_the_type_of_their_defaults():
    params = resolve_params(ENV, {"mass": 2, "lives": 1e3, "goal": [1, 2.5]})
    assert {name: (value.dtype.name, value.tolist()) for name, value in params.items()} == {
        "mass": ("float32", 2.0),
        "lives": ("int32", 1000),
        "windy": ("bool", False),
        "goal": ("float32", [1.0, 2.5]),
    }
    assert all(type(value) is np.ndarray for value in params.values())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"mas": 1}, "Did you mean mass?"),
        ({"mass": [1]}, "a single value"),
        ({"mass": "2"}, "takes numbers"),
        ({"mass": True}, "takes numbers"),
        ({"mass": None}, "takes numbers"),
        ({"mass": {"a": 1}}, "takes numbers"),
        ({"mass": float("nan")}, "takes numbers"),
        ({"mass": 1e39}, "too large for float32"),
        ({"mass": 10**400}, "too large for float32"),
        ({"lives": 2.5}, "write the default as a float"),
        ({"lives": 2**31}, "fit in int32"),
        ({"lives": float("inf")}, "fit in int32"),
        ({"windy": 1}, "true or false"),
        ({"goal": 1}, "shape (2,)"),
        ({"goal": [1, [2, 3]]}, "takes numbers"),
        ({"goal": [1, True]}, "takes numbers"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(overrides, words):
    with pytest.raises(UsageError, match=f"env.params.{next(iter(overrides))} ") as error:
        resolve_params(ENV, overrides)
    assert words in str(error.value)


@pytest.mark.parametrize("defaults", [{"mode": "easy"}, {"a": None}, {"a": [[1], []]}, {"a": 2**40}, [1.0]])
def test_defaults_must_be_numbers(defaults):
    with pytest.raises(UsageError, match="default_params"):
        resolve_params(SimpleNamespace(default_params=defaults), {})
