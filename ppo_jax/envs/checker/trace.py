"""Finds the mistakes that show when an env is traced. Nothing here compiles or runs the env.

A problem is a message that states a mistake and how to fix it.
"""

import contextlib
import inspect
import math
import numbers
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from ppo_jax import spaces
from ppo_jax.envs.base import Env, EnvParams, TimeStep, abstract_action
from ppo_jax.envs.checker.findings import EnvCheckError, state_leaves
from ppo_jax.errors import UsageError, suggest
from ppo_jax.utils import imports

_ARGUMENTS = {"reset": ("key", "params"), "step": ("key", "state", "action", "params")}
_RETURNS = {
    "reset": "state, pj.TimeStep(obs=obs)",
    "step": "state, pj.TimeStep(obs=obs, reward=reward, terminated=terminated)",
}

# The advice for each of jax's tracing errors. Subclasses come before their bases.
_TRACING_MISTAKES: dict[type[Exception], str] = {
    jax.errors.TracerBoolConversionError: (
        "uses a traced value in Python control flow (if, while, and, or, not, min, max). "
        "Use jnp.where(condition, a, b) or jax.lax.cond, & | ~ for logic, and jnp.minimum or jnp.maximum."
    ),
    jax.errors.TracerArrayConversionError: (
        "hands a traced value to numpy. Use jax.numpy (jnp.sin, not np.sin), "
        "and index a table as jnp.asarray(table)[index]."
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python index or count. Index a list as jnp.asarray(table)[index], "
        "and loop with jax.lax.fori_loop."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "indexes with a traced mask, so the result has no fixed shape. Use jnp.where(mask, values, 0)."
    ),
    jax.errors.ConcretizationTypeError: (
        "needs a Python number (for float(), int(), .item(), math or a size) but has a traced value. "
        "Use jax.numpy (jnp.sin, not math.sin) and .astype(), and take sizes from the constructor."
    ),
    jax.errors.UnexpectedTracerError: (
        "uses a traced value that an earlier call stored in self or a global. "
        "Keep all that changes in the state."
    ),
}


class _Traced(NamedTuple):
    """What tracing one call of `reset` or `step` has shown."""

    problems: list[str]
    usable: bool = False  # whether it returned a state made of arrays
    state: Any = None  # as shapes and dtypes
    masked: bool = False  # whether it returned an action mask


def find_problems(env: Env, params: EnvParams) -> list[str]:
    """Returns the problems of an env. One that keeps `reset` from being traced hides those of `step`."""
    problems = list(_attribute_problems(env))
    if blocking := [*_space_problems(env), *signature_problems(env)]:
        return blocking + problems

    key = jax.eval_shape(jax.random.key, 0)
    reset = _trace(env, "reset", key, params)
    problems += reset.problems
    if not reset.usable:
        return problems

    step = _trace(env, "step", key, *step_arguments(env, reset.state), params)
    problems += step.problems
    if step.usable:
        problems += _state_differences(reset.state, step.state)
        if reset.masked != step.masked:
            with_mask, without_mask = ("reset", "step") if reset.masked else ("step", "reset")
            problems.append(
                f"{with_mask} gives an action_mask but {without_mask} does not. Give one in both."
            )
    return problems


def step_arguments(env: Env, first_state: Any) -> tuple[Any, Any]:
    """Returns the shapes and dtypes of the state and action that `step` gets. No type in them is weak."""
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), first_state)
    return state, abstract_action(env.action_space)


@contextlib.contextmanager
def explain_errors(env: Env, method: str, params: EnvParams) -> Iterator[None]:
    """Turns an exception from tracing the env's `method` into an `EnvCheckError` with advice."""
    try:
        yield
    except Exception as error:
        raise EnvCheckError(env, [_explain(method, error, params)]) from error


def _space_problems(env: Env) -> Iterator[str]:
    for attribute, root in [("observation_space", "obs"), ("action_space", "action")]:
        try:
            space = getattr(env, attribute, None)
        except Exception as error:
            yield imports.explain(attribute, error)
            continue
        if not isinstance(space, Space):
            description = "missing" if space is None else f"{reprlib.repr(space)}, not a Gymnasium space"
            example = "Box(-1.0, 1.0, (3,))" if root == "obs" else "Discrete(2)"
            yield f"{attribute} is {description}. Set it, as in {attribute} = gymnasium.spaces.{example}."
            continue
        try:
            leaves = spaces.leaves(space, root)
        except UsageError as error:
            yield f"{attribute}: {error}"
            continue
        if not leaves:
            yield f"{attribute} is empty. Give it at least one part."
        for name, leaf in leaves.items():
            if 0 in (leaf.shape or ()):
                yield f"{attribute}: {name} has shape {leaf.shape}, which holds nothing. Leave it out."
            if root == "action" and isinstance(leaf, Box) and leaf.dtype.kind != "f":
                yield (
                    f"action_space: {name} is a Box of {leaf.dtype}, but Box actions are continuous. "
                    "Use a float32 Box, or MultiDiscrete for whole numbers."
                )


def _attribute_problems(env: Env) -> Iterator[str]:
    limit: Any = env.max_episode_steps
    if limit is not None and not (_is_number(limit, numbers.Integral) and 1 <= limit < 2**31):
        yield f"max_episode_steps is {limit!r}. Make it an int from 1 to 2**31 - 1, or None for no limit."
    if env.dt is not None and not (_is_number(env.dt, numbers.Real) and 0 < env.dt < math.inf):
        yield f"dt is {env.dt!r}. Make it the seconds per step, as a positive Python number, or None."


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def signature_problems(env: Env) -> Iterator[str]:
    """Yields a problem for each of `reset` and `step` that does not take the API's arguments."""
    for method, arguments in _ARGUMENTS.items():
        signature = inspect.signature(getattr(env, method))
        try:
            signature.bind(*arguments)
        except TypeError:
            fits = False
        else:  # other names are fine, but the API's names in another order are a mix-up
            pairs = zip(signature.parameters, arguments, strict=False)
            fits = all(actual == expected for actual, expected in pairs if actual in arguments)
        if not fits:
            yield (
                f"{method} takes ({', '.join(['self', *signature.parameters])}). "
                f"Define it as {method}(self, {', '.join(arguments)})."
            )


def _trace(env: Env, method: str, *arguments: Any) -> _Traced:
    """Traces one call of the env's `method`, and checks its result."""
    results: list[_Traced] = []

    # The result is inspected inside the trace, since a wrong one may be nothing that jax can return.
    def call(*traced: Any) -> None:
        results.append(_check_result(env, method, getattr(env, method)(*traced)))

    try:
        jaxpr = jax.make_jaxpr(call)(*arguments)
    except Exception as error:
        return _Traced([_explain(method, error, params=arguments[-1])])
    # jax itself may object to a leaked tracer only once the program runs.
    if any(isinstance(constant, jax.core.Tracer) for constant in jaxpr.consts):
        return _Traced([f"{method} {_TRACING_MISTAKES[jax.errors.UnexpectedTracerError]}"])
    return results[0]


def _explain(method: str, error: Exception, params: EnvParams) -> str:
    """Returns the problem for an exception from tracing, with the user's line and any advice that fits."""
    if isinstance(error, UsageError):
        return f"{method}: {error}"
    for kind, advice in _TRACING_MISTAKES.items():
        if isinstance(error, kind):
            place = imports.culprit(error)
            return f"{method}{place and ' at '}{place} {advice}"
    message = imports.explain(method, error)
    if isinstance(error, KeyError) and f"params[{error}]" in message.replace('"', "'"):
        return f"{message}. It is not in default_params. {suggest(str(error.args[0]), params)}"
    if "Shapes must be" in str(error):
        return f"{message.splitlines()[0]} Params and state are traced: take sizes from the constructor."
    return message


def _check_result(env: Env, method: str, result: Any) -> _Traced:
    """Checks what `reset` or `step` returned."""
    match result:
        case (state, TimeStep() as time_step):
            pass
        case (_, Mapping() as parts) if any(isinstance(part, TimeStep) for part in parts.values()):
            return _Traced([f"{method} returns a TimeStep for each behavior. Subclass pj.MultiAgentEnv."])
        case _:
            return _Traced([f"{method} returns {_describe_result(result)}. Return `{_RETURNS[method]}`."])

    problems = list(obs_problems(env.observation_space, time_step.obs, "obs"))
    problems += _mask_problems(env.action_space, time_step.action_mask)
    for field in ("active", "to_move", "group", "group_reward"):
        if getattr(time_step, field) is not None:
            problems.append(f"{field} is for a pj.MultiAgentEnv. Leave it out.")
    if method == "step":
        problems += _outcome_problems(time_step)
    non_arrays = list(state_problems(state))
    problems = [f"{method}: {problem}" for problem in [*problems, *non_arrays]]
    if non_arrays:
        return _Traced(problems)
    masked = time_step.action_mask is not None
    return _Traced(problems, usable=True, state=jax.tree.map(_abstract, state), masked=masked)


def state_problems(state: Any) -> Iterator[str]:
    """Yields a problem for each leaf of a state that cannot become an array."""
    for name, leaf in state_leaves(state).items():
        if _abstract(leaf) is None:
            yield (
                f"{name} is {_describe(leaf)}, not an array. Build the state from arrays and numbers, "
                "in a NamedTuple, a dict, or a dataclass under @jax.tree_util.register_dataclass."
            )


def _describe_result(result: Any) -> str:
    match result:
        case TimeStep():
            return "a TimeStep without a state"
        case (TimeStep(), _):
            return "the TimeStep before the state"
        case (_, dict()) | (_, _, _, dict()) | (_, _, _, _, dict()):
            return f"a tuple of {len(result)} in the style of Gymnasium"
        case tuple() if len(result) == 2:
            return f"{_describe(result[1])} in place of a TimeStep"
    return _describe(result)


def _abstract(value: Any) -> jax.ShapeDtypeStruct | None:
    """Returns the shape and dtype of the array that a value would become, or None if it cannot become one."""
    if value is None or isinstance(value, str):
        return None
    try:
        array = jnp.asarray(value)
    except jax.errors.UnexpectedTracerError:
        raise
    except (TypeError, ValueError, OverflowError):
        return None
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=getattr(array, "weak_type", False))


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"an array of {value.dtype} with shape {value.shape}"
    return "None" if value is None else f"of type {type(value).__name__}"


def obs_problems(space: Space, value: Any, name: str) -> Iterator[str]:
    """Yields each way in which an observation's structure, shapes or dtypes do not fit its space."""
    if isinstance(space, Dict):
        if not isinstance(value, Mapping) or set(value) != set(space.spaces):
            yield f"{name} is {_describe(value)}. Its space wants a dict with keys {list(space.spaces)}."
            return
        for key, child in space.spaces.items():
            yield from obs_problems(child, value[key], f"{name}.{key}")
    elif isinstance(space, Tuple):
        if not isinstance(value, tuple | list) or len(value) != len(space.spaces):
            yield f"{name} is {_describe(value)}. Its space wants a tuple of {len(space.spaces)}."
            return
        for index, child in enumerate(space.spaces):
            yield from obs_problems(child, value[index], f"{name}.{index}")
    else:
        assert isinstance(space, spaces.Leaf)
        yield from _obs_leaf_problems(space, value, name)


def _obs_leaf_problems(space: spaces.Leaf, value: Any, name: str) -> Iterator[str]:
    array, kind, space_dtype = _abstract(value), type(space).__name__, spaces.dtype_of(space)
    if array is None:
        yield f"{name} is {_describe(value)}. Its {kind} space wants one array of shape {space.shape}."
        return
    if array.shape != space.shape:
        same_size = array.size == math.prod(space.shape or ())
        hint = f"Use jnp.reshape(obs, {space.shape})." if same_size else "Change one to fit the other."
        yield f"{name} has shape {array.shape}, but its space has shape {space.shape}. {hint}"
    if not (_is_real(array) if space_dtype.kind == "f" else _is_integer_or_bool(array)):
        hint = f"Convert it with .astype(jnp.{space_dtype})"
        yield (
            f"{name} is {array.dtype}, but its {kind} space holds {space_dtype}. "
            + (f"{hint}." if space_dtype.kind == "f" else f"{hint}, or make the space a float32 Box.")
        )


def _is_integer_or_bool(array: jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jnp.bool_) or jnp.issubdtype(array.dtype, jnp.integer)


def _is_real(array: jax.ShapeDtypeStruct) -> bool:
    return _is_integer_or_bool(array) or jnp.issubdtype(array.dtype, jnp.floating)


def _mask_problems(action_space: Space, mask: Any) -> Iterator[str]:
    if mask is None:
        return
    branches, array = spaces.branches(action_space), _abstract(mask)
    if not branches:
        yield "there is an action_mask, but no discrete action to mask. Leave it out."
    elif array is None or array.shape != (sum(branches),):
        yield (
            f"action_mask is {_describe(mask if array is None else array)}, but it "
            f"needs shape ({sum(branches)},): one bool for each choice, "
            f"with the branches {reprlib.repr(list(branches))} end to end (jnp.concatenate)."
        )
    elif not _is_integer_or_bool(array):
        yield f"action_mask is {array.dtype}. Make it bool, with True for each allowed choice."


def metrics_problem(metrics: Any) -> str | None:
    """Returns the problem if a time step's `metrics` is not a dict with string keys."""
    if isinstance(metrics, Mapping) and all(isinstance(name, str) for name in metrics):
        return None
    return f"metrics is {_describe(metrics)}. Make it a dict of scalars, keyed by strings."


def _outcome_problems(time_step: TimeStep) -> Iterator[str]:
    """Yields the problems of a step's reward, termination and truncation flags, and metrics."""
    flags = {"terminated": time_step.terminated, "truncated": time_step.truncated}
    scalars = {"reward": time_step.reward, **flags}
    if problem := metrics_problem(time_step.metrics):
        yield problem
    else:
        scalars |= {f"metrics[{name!r}]": value for name, value in time_step.metrics.items()}
    for name, value in scalars.items():
        array = _abstract(value)
        if array is None or not _is_real(array):
            yield f"{name} is {_describe(value)}. Make it a {'bool' if name in flags else 'number'}."
        elif array.shape != ():
            reduce = "any" if name in flags else "sum"
            yield f"{name} has shape {array.shape}. Make it a scalar, by indexing or with .{reduce}()."
        elif name in flags and array.dtype != jnp.bool_:
            yield f"{name} is {array.dtype}. Make it a bool, with a comparison or .astype(bool)."


def _state_differences(reset_state: Any, step_state: Any) -> Iterator[str]:
    """Yields each difference in structure, shape or dtype between the states of `reset` and `step`."""
    from_reset, from_step = state_leaves(reset_state), state_leaves(step_state)
    reset_structure: Any = jax.tree.structure(reset_state)
    step_structure = jax.tree.structure(step_state)
    if reset_structure != step_structure:
        unmatched = [f"only reset gives {name}" for name in from_reset if name not in from_step]
        unmatched += [f"only step gives {name}" for name in from_step if name not in from_reset]
        detail = ", ".join(unmatched) or f"{reset_structure} against {step_structure}"
        yield (
            f"The state's structure differs between reset and step: {detail}. "
            "Return the same containers and fields from both, with zeros for what has no value yet."
        )
    for name, before in from_reset.items():
        after = from_step.get(name, before)
        if before.shape != after.shape:
            yield (
                f"{name} has shape {before.shape} from reset but {after.shape} from step. "
                "Keep it the same; look for broadcasting, as with an action of shape (1,)."
            )
        if before.dtype != after.dtype and not _takes_dtype(after, before.dtype):
            yield (
                f"{name} is {before.dtype} from reset but {after.dtype} from step. "
                "Give it one dtype in both: write 0.0 for a float, or use .astype()."
            )


def _takes_dtype(value: jax.ShapeDtypeStruct, dtype: Any) -> bool:
    """Returns whether `value` is a Python scalar that becomes `dtype` without loss, as 0 does float32."""
    kind = jnp.number if jnp.issubdtype(value.dtype, jnp.integer) else jnp.inexact
    return value.weak_type and jnp.issubdtype(dtype, kind)
