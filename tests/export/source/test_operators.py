"""These tests turn the functions of the lowering's tests into code, and compare it with onnxruntime."""

import functools
import io
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ppo_jax as pj
from bench import headers
from ppo_jax.export.lowering import rules
from ppo_jax.export.lowering.convert import lower
from ppo_jax.export.source.operators import RULES
from ppo_jax.export.source.publish import Header, Script, source_of
from ppo_jax.export.source.translate import RANDOM_INPUTS, translate
from tests.export.lowering.test_convert import FUNCTIONS, MOVES, NETWORKS, PORTABLE, Fn, sample, spec
from tests.export.source.running import assert_same, in_c, in_godot
from tests.processes import needs_godot

ROWS = 8
MIXED = [spec(6, dtype=dtype) for dtype in (np.float32, np.int32, np.uint8, bool)]


def model_of(fn, *specs, weights=()):
    def named(weights, inputs, noise):
        results = jax.tree.leaves(fn(weights, *inputs.values()))
        return {
            f"y{i}": y.reshape(1, -1) if y.shape[:1] != batch(inputs) else y for i, y in enumerate(results)
        }

    def batch(inputs):
        return inputs["x0"].shape[:1]

    lower(named, weights, {f"x{i}": x for i, x in enumerate(specs)}, {}).write(file := io.BytesIO(), weights)
    return file.getvalue()


def played(model, specs):
    rng = np.random.default_rng(0)
    inputs = {f"x{i}": sample(rng, (ROWS, *x.shape), x.dtype) for i, x in enumerate(specs)}
    return model, headers.in_onnxruntime(model, inputs, np.ones(ROWS, bool))


def random_chains(_, whole, count=40, seed=0):
    """Chains of views, sums and joins, which meet each other's strides and reuse each other's memory."""
    rng, results = np.random.default_rng(seed), []
    for _ in range(count):
        shape = rng.integers(1, 4, rng.integers(1, 4)).tolist()
        x = whole[:, : np.prod(shape)].reshape(-1, *shape).astype(np.float32)
        for name in rng.choice(list(MOVES), rng.integers(2, 7)):
            x = MOVES[name](x, int(rng.integers(12)))
        results.append(x)
    return results


@functools.cache
def cases():
    """By a header's name, a model and what onnxruntime makes of it."""
    found = {
        re.sub(r"\W", "", name): played(model_of(lambda _, *xs, fn=fn: fn(*xs), *MIXED), MIXED)
        for name, fn in FUNCTIONS.items()
        if name != "nesting"  # which adds no operator
    }
    for name in ("convolutions", "pooling", "attention"):
        body, *specs = NETWORKS[name]
        examples = [spec(2, *x.shape, dtype=x.dtype) for x in specs]
        shapes = jax.eval_shape(functools.partial(Fn(body).init, jax.random.key(0)), *examples)
        weights = jax.tree.map(lambda x: 0.3 * sample(np.random.default_rng(1), x.shape, np.float32), shapes)
        found[name] = played(model_of(Fn(body).apply, *specs, weights=weights), specs)
    whole = spec(27, dtype=np.int32)
    return found | {"chains": played(model_of(random_chains, whole), [whole])}


def test_every_operator_of_the_built_in_lowering_has_a_rule():
    assert set(PORTABLE.split()) - {"Range"} == {*RULES, *RANDOM_INPUTS}  # a Range is always a constant


def test_headers_compute_what_onnxruntime_does_with_no_undefined_behavior(tmp_path):
    for name, (model, _) in cases().items():
        (path := tmp_path / f"{name}.h").write_text(source_of(model, Header(path), {})[1])
    episodes = {name: expected for name, (_, expected) in cases().items()}
    checks = (
        "-fsanitize=signed-integer-overflow,float-cast-overflow,bounds",
        "-fsanitize-undefined-trap-on-error",
    )
    for name, outputs in in_c(tmp_path, episodes, *checks).items():
        assert_same(outputs, episodes[name].outputs, name)


def without_erf(_, *xs):
    return [y for place, y in enumerate(FUNCTIONS["elementwise"](*xs)) if place != 4]


@needs_godot
def test_scripts_compute_what_onnxruntime_does(tmp_path):
    elementwise = played(model_of(without_erf, *MIXED), MIXED)
    for name, (model, expected) in (cases() | {"elementwise": elementwise}).items():
        program, text = source_of(model, Script(path := tmp_path / "policy.gd"), {})
        path.write_text(text)
        assert_same(in_godot(path, program, expected.inputs), expected.outputs, name)


def test_tanh_is_within_a_few_roundings_and_no_input_makes_c_misbehave(tmp_path):
    def fn(_, x):
        return (
            jnp.tanh(x),
            jnp.clip(x, -1, 1),
            x.astype(np.int32),
            jnp.take(jnp.arange(5.0), x.astype(int), mode="clip"),
        )

    special = [0, 1e-30, 1e30, -3e38, np.inf, -np.inf, np.nan]
    x = np.float32([*np.linspace(-10, 10, 4000), *special])[None]
    model = model_of(fn, spec(x.size))
    (path := tmp_path / "edges.h").write_text(source_of(model, Header(path), {})[1])
    episodes = {"edges": headers.in_onnxruntime(model, {"x0": x}, np.ones(1, bool))}
    tanh, clipped, whole, taken = in_c(tmp_path, episodes, "-O2")["edges"].values()
    np.testing.assert_allclose(tanh, np.tanh(x.astype(float)), rtol=4e-7)
    assert np.nanmax(np.abs(tanh)) == 1 and np.isnan(clipped[0, -1])
    assert whole[0, -5:].tolist() == [2**31 - 1, -(2**31), 2**31 - 1, -(2**31), 0]
    assert taken[0, -5:].tolist() == [4, 0, 4, 0, 0]


def test_chains_are_fused_and_a_deep_network_needs_no_more_memory_than_a_shallow_one():
    def layers(kernels, x):
        for kernel in kernels:
            x = jnp.clip(jnp.tanh(x @ kernel + 1) * 2, -1, 1)
        return x

    kernels = list(sample(np.random.default_rng(0), (6, 10, 10), np.float32))
    program = translate(model_of(layers, spec(10), weights=kernels))
    assert program.scratch_bytes == 2 * 10 * 4 and len(program.main.loops) == 6 * 3


@pytest.mark.parametrize(
    ("rule", "form", "message"),
    [
        (lambda op, x, **_: op("Softsign", x), Header, "operator Softsign, which a C header cannot"),
        (
            lambda op, x, **_: op("CumSum", x, np.int64(1), exclusive=1),
            Header,
            "CumSum with 2 inputs and excl",
        ),
        (lambda op, x, **_: op("Mod", x, x), Header, "operator Mod without fmod=1"),
        (lambda op, x, **_: op("Erf", x), Script, "Erf on float32, which a GDScript file cannot"),
    ],
)
def test_an_operator_without_a_rule_is_named(monkeypatch, rule, form, message):
    monkeypatch.setitem(rules.REGISTERED, "cbrt", rule)
    with pytest.raises(pj.UsageError, match=message):
        source_of(model_of(lambda _, x: jnp.cbrt(x), spec(3)), form(Path("policy")), {})


@pytest.mark.parametrize(
    ("form", "sizes", "message"),
    [
        (Header, (1, 2001, 2000), "has 4,002,000 weights, and the limit for a C header is 4,000,000"),
        (Header, (1001, 2, 1000), "has 4,004,000 bytes of working memory"),
        (Script, (1, 1001, 1000), "has 1,001,000 weights, and the limit for a GDScript file is 1,000,000"),
        (Script, (100, 100, 100), "has 1,020,001 operations in one call"),
    ],
)
def test_a_network_too_large_is_refused_with_its_size(form, sizes, message):
    kernel = np.random.default_rng(0).random(sizes[1:], np.float32)
    model = model_of(lambda kernel, x: (x @ kernel).max((1, 2)), spec(*sizes[:2]), weights=kernel)
    with pytest.raises(pj.UsageError, match=message):
        source_of(model, form(Path("policy")), {})
