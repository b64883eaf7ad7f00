"""Turns `ppo.optimizer` and `ppo.learning_rate_schedule` into a `Learner`'s arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ppo_jax.algo import epochs, muon
from ppo_jax.config.schema import PPOConfig
from ppo_jax.errors import UsageError, suggest
from ppo_jax.policy.policy import Params, Policy
from ppo_jax.training.extensions.user_code import check_shape, explaining
from ppo_jax.utils import imports, variables
from ppo_jax.utils.console import warn

_RATE_SETTINGS = ("learning_rate", "learning_rate_schedule")


def _adam(learning_rate: float, **kwargs: Any) -> optax.GradientTransformation:
    return optax.adam(learning_rate, **{"eps": epochs.ADAM_EPS} | kwargs)


def _adamw(learning_rate: float, **kwargs: Any) -> optax.GradientTransformation:
    """Returns AdamW, with no decay of the biases and the standard deviation."""
    defaults = {"eps": epochs.ADAM_EPS, "mask": lambda params: jax.tree.map(lambda x: x.ndim > 1, params)}
    return optax.adamw(learning_rate, **defaults | kwargs)


def _muon(learning_rate: float, **kwargs: Any) -> optax.GradientTransformation:
    """Returns `muon.MUON` as optax has it, where its constants are arguments."""

    def labels(params: Params) -> Any:
        return {
            name: jax.tree.map(
                lambda x, name=name: "muon" if x.ndim == 2 and "head" not in name else "adam", part
            )
            for name, part in params.items()
        }

    of_matrices = optax.contrib.muon(learning_rate, **{"consistent_rms": muon.RMS} | kwargs)
    return optax.partition({"muon": of_matrices, "adam": _adam(learning_rate)}, labels)


_BUILT_IN: dict[str, Callable[..., Any]] = {"adam": _adam, "adamw": _adamw, "muon": _muon}
_OF_THE_KERNELS = {"adam": epochs.ADAM, "muon": muon.MUON}  # the same, while they have no arguments


def learner_arguments(settings: PPOConfig, policy: Policy) -> dict[str, Any]:
    """Returns `optimizer`, and `has_own_rate` and `rate_schedule` where they are not the defaults."""
    arguments: dict[str, Any] = {}
    if settings.optimizer in _OF_THE_KERNELS and not settings.optimizer_kwargs:
        arguments["optimizer"] = _OF_THE_KERNELS[settings.optimizer]
    else:
        arguments["optimizer"], arguments["has_own_rate"] = _optimizer(settings, policy)
    if ":" in settings.learning_rate_schedule:
        arguments["rate_schedule"] = _schedule(settings.learning_rate_schedule)
    changed = [key for key in _RATE_SETTINGS if getattr(settings, key) != getattr(PPOConfig(), key)]
    if arguments.get("has_own_rate") and changed:
        warn(
            f"ppo.optimizer has its own learning rate, so ppo.{changed[0]} is not used. To use it, give a "
            "function that takes learning_rate."
        )
    return arguments


def _optimizer(settings: PPOConfig, policy: Policy) -> tuple[optax.GradientTransformation, bool]:
    name, kwargs = settings.optimizer, variables.expanded(settings.optimizer_kwargs, "ppo.optimizer_kwargs")
    if name not in _BUILT_IN and ":" not in name:
        raise UsageError(
            f"ppo.optimizer={name} is not built in. {suggest(name, _BUILT_IN)} Another of optax's is "
            f"written optax:{name}, and your own file.py:function."
        )
    if "learning_rate" in kwargs:
        raise UsageError("ppo.optimizer_kwargs has learning_rate. Set ppo.learning_rate instead.")
    if name == "adam" and (unknown := sorted(kwargs.keys() - inspect.signature(optax.adam).parameters)):
        raise UsageError(
            f"ppo.optimizer_kwargs has {unknown[0]}, which Adam does not take. If it is for another "
            "optimizer, name that too, as in ppo.optimizer=muon."
        )
    optimizer = _BUILT_IN.get(name) or imports.resolve(name, "ppo.optimizer")
    has_own_rate = not (callable(optimizer) and "learning_rate" in inspect.signature(optimizer).parameters)
    if kwargs and not callable(optimizer):
        raise UsageError(
            "ppo.optimizer is built already, so ppo.optimizer_kwargs cannot reach it. Leave them out."
        )
    with explaining("ppo.optimizer"):
        if callable(optimizer):
            optimizer = optimizer(**kwargs if has_own_rate else kwargs | {"learning_rate": 1.0})
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):  # as `optax.MultiSteps` has
            raise UsageError(
                f"ppo.optimizer gives a {type(optimizer).__name__}. Give an optax transformation."
            )
        params = policy.weight_shapes().params
        jax.eval_shape(lambda params: optimizer.update(params, optimizer.init(params), params), params)
    return optax.GradientTransformation(optimizer.init, optimizer.update), has_own_rate


def _schedule(source: str) -> optax.Schedule:
    function = imports.resolve(source, setting := "ppo.learning_rate_schedule")

    def schedule(count: Any) -> jax.Array:
        return check_shape(function(count), (), setting, "Return the rate after so many gradient steps.")

    with explaining(setting):
        jax.eval_shape(schedule, jnp.zeros((), jnp.int32))
    return schedule
