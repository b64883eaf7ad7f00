"""These tests lower jax functions to ONNX, and compare onnxruntime's results with jax's."""

import io

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import ppo_jax as pj
from ppo_jax.export.lowering import rules
from ppo_jax.export.lowering.convert import NoiseSpec, lower

# Every operator that the built-in rules may emit. Adding one takes a look at Unity's list of operators.
PORTABLE = """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool Cast Ceil Concat Conv
Cos Cosh CumSum Div Equal Erf Exp Expand Floor Gather Greater GreaterOrEqual Identity Less LessOrEqual Log
MatMul Max MaxPool Min Mod Mul Neg Not Or Pad Pow RandomNormalLike RandomUniformLike Range Reciprocal
ReduceMax ReduceMin ReduceProd ReduceSum Relu Reshape Round Shape Sigmoid Sign Sin Sinh Slice Sqrt Squeeze
Sub Tan Tanh Tile TopK Transpose Where Xor"""


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def export(fn, weights, inputs, noise=None):
    file = io.BytesIO()
    lower(fn, weights, inputs, noise or {}).write(file, weights)
    model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model, full_check=True)
    return model


def session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options)


def ops(model):
    return [node.op_type for node in model.graph.node]


def sample(rng, shape, dtype):
    if dtype == np.float32:
        return rng.standard_normal(shape, np.float32)
    low, high = {"bool": (0, 2), "uint8": (0, 256), "int32": (-7, 8)}[np.dtype(dtype).name]
    return rng.integers(low, high, shape).astype(dtype)


def agree(fn, *specs, weights=(), batch=5):
    """Exports `fn(weights, *arrays)` and compares every result with jax's, at `batch` and at 1."""

    def named(weights, inputs, noise):
        return {f"y{i}": y for i, y in enumerate(jax.tree.leaves(fn(weights, *(inputs[n] for n in names))))}

    names = [f"x{i}" for i in range(len(specs))]
    model = export(named, weights, dict(zip(names, specs, strict=True)))
    runtime, rng = session(model), np.random.default_rng(0)
    inputs = {name: sample(rng, (batch, *s.shape), s.dtype) for name, s in zip(names, specs, strict=True)}
    wanted = jax.jit(named, compiler_options={"xla_backend_optimization_level": 0})(weights, inputs, {})
    feed = {name: x.astype(np.int64) if x.dtype == np.int32 else x for name, x in inputs.items()}
    for rows in (batch, 1):
        results = runtime.run(None, {name: x[:rows] for name, x in feed.items()})
        for output, got in zip(runtime.get_outputs(), results, strict=True):
            want = np.asarray(wanted[output.name])
            if rows == 1 and output.shape[:1] != ["batch"]:
                continue  # it mixes rows, so jax's result for the whole batch says nothing
            want = want[:1] if rows == 1 else want
            want = want.astype(np.int64) if want.dtype == np.int32 else want
            assert (got.shape, got.dtype) == (want.shape, want.dtype), output.name
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=output.name)
    if not rules.REGISTERED:
        assert set(ops(model)) <= set(PORTABLE.split())
    return model


def agree_module(module, *specs):
    examples = [spec(2, *s.shape, dtype=s.dtype) for s in specs]
    shapes = jax.eval_shape(lambda *xs: module.init(jax.random.key(0), *xs), *examples)
    rng = np.random.default_rng(1)
    weights = jax.tree.map(lambda s: 0.3 * sample(rng, s.shape, np.float32), shapes)
    return agree(module.apply, *specs, weights=weights)


class Fn(nn.Module):
    body: object

    @nn.compact
    def __call__(self, *xs):
        return self.body(*xs)


def cnn(image):
    x = nn.relu(nn.Conv(4, (3, 3), 2, "VALID")(image / 255))
    x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(x)), (2, 2), (2, 2))
    return nn.Dense(3)(x.reshape(x.shape[0], -1))


NETWORKS = {
    "activations": (
        lambda x: (
            [
                nn.Dense(3)(act(4 * nn.Dense(8)(x)))
                for act in (
                    nn.tanh,
                    nn.relu,
                    nn.elu,
                    nn.swish,
                    nn.gelu,
                    nn.softplus,
                    nn.leaky_relu,
                    nn.selu,
                    nn.relu6,
                )
            ]
            + [nn.gelu(x, approximate=False), jax.nn.mish(x), nn.log_sigmoid(x), nn.glu(x)]
        ),
        spec(6),
    ),
    "cnn": (cnn, spec(11, 9, 3, dtype=np.uint8)),
    "convolutions": (
        lambda x: [
            nn.Conv(4, (3, 2), (2, 1), "SAME", feature_group_count=2)(x),
            nn.Conv(2, (2, 2), kernel_dilation=2, padding=((-1, 2), (0, 1)))(x),
            nn.Conv(2, (3,), padding="CIRCULAR")(x[:, 0]),
            nn.ConvTranspose(2, (3, 3), (2, 2))(x),
            lax.conv(x, jnp.linspace(-1, 1, 56).reshape(2, 7, 2, 2), (2, 1), "SAME"),
        ],
        spec(7, 6, 4),
    ),
    "pooling": (
        lambda x: [
            nn.max_pool(x, (3, 3), (2, 2), "SAME"),
            nn.max_pool(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (2, 2)),
            nn.pooling.min_pool(x, (2, 1)),
            nn.avg_pool(x, (3, 2), (1, 2), "SAME"),
            nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False),
        ],
        spec(7, 6, 2),
    ),
    "gru": (lambda h, x: nn.GRUCell(4)(h, x), spec(4), spec(3)),
    "lstm": (
        lambda m, x: [cell(4)(tuple(jnp.split(m, 2, -1)), x) for cell in (nn.LSTMCell, nn.OptimizedLSTMCell)],
        spec(8),
        spec(3),
    ),
    "unrolled rnn": (lambda x: nn.RNN(nn.GRUCell(4), reverse=True)(x), spec(3, 2)),
    "norms": (
        lambda x: [nn.LayerNorm()(x), nn.RMSNorm()(x), nn.GroupNorm(2)(x)],
        spec(3, 2, 8),
    ),
    "attention": (
        lambda x, keep: [
            nn.MultiHeadDotProductAttention(2)(x, mask=nn.make_causal_mask(x[..., 0])),
            jax.nn.dot_product_attention(
                x[:, :, None], x[:, :, None], x[:, :, None], mask=keep[:, None, None]
            ),
        ],
        spec(3, 4),
        spec(3, dtype=bool),
    ),
    "embedding": (lambda i: [nn.Embed(8, 3)(i), nn.one_hot(i, 6)], spec(2, dtype=np.int32)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_agree_with_jax(name):
    body, *specs = NETWORKS[name]
    agree_module(Fn(body), *specs)


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (g,))
TABLE = np.linspace(-1, 1, 24, dtype=np.float32).reshape(6, 4)

# Each takes float32 [batch, 6], int32 [batch, 6], uint8 [batch, 6] and bool [batch, 6].
FUNCTIONS = {
    "elementwise": lambda x, i, u, b: [
        *(f(x) for f in (jnp.floor, jnp.ceil, jnp.sign, jnp.expm1, lax.erf, jnp.sin, jnp.cos, jnp.exp2)),
        *(f(x) for f in (jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.square, jnp.negative)),
        *(f(jnp.tanh(x) * 0.9) for f in (jnp.arcsin, jnp.arccos, jnp.arctanh, jnp.tan, jnp.log1p)),
        *(f(1.5 + abs(x)) for f in (jnp.log, jnp.sqrt, lax.rsqrt, jnp.arccosh, jnp.log2)),
        *(x**n for n in (0, 1, 2, 5, -2)),
        abs(x) ** 0.7,
        2.0**i,
        x % 0.75,
        jnp.round(i / 2),
        lax.round(i / 2),
        jnp.clip(x, -0.5, TABLE[:, 0]),
        lax.clamp(-0.5, x, 0.5),
        jnp.isfinite(x / i),
        jnp.nan_to_num(0.0 * x / i),
    ],
    "integers and bools": lambda x, i, u, b: [
        *(i // 3, i % 3, 20 // i, 20 % i, lax.div(i, i - 1), i**3, abs(i), jnp.sign(i), -i, i * 2**30 > 0),
        *(
            u + u,
            (u * 3) / 2,
            u - 200,
            u // 7,
            u > 99,
            u == 4,
            u.max(1),
            u.sum(1),
            u.argmax(1),
            jnp.maximum(u, 9),
        ),
        *(jnp.where(b, u, 7), jnp.where(x > 0, b, i > 0), b & (i < 0), b | (i <= 0), b ^ (i >= 0), ~b),
        *(b == (i != 0), b > (i > 0), b.any(1), b.all(1), b.sum(1), b.argmax(1), b.max(1), jnp.cumsum(b, 1)),
        *(jnp.pad(v, ((0, 0), (1, 2)), constant_values=1) for v in (i, u, b)),
        *(v.astype(t) for v in (200 * x, 50 * i, u, b) for t in (np.float32, np.int32, np.uint8, bool)),
        (50 * i).astype(np.uint8).astype(np.float32),
        i.astype(bool).astype(np.int32),
        lax.select_n(i % 3, x, 2 * x, 3 * x),
    ],
    "distributions": lambda x, i, u, b: [
        *(f(jnp.where(b | (i > -4), x, -jnp.inf)) for f in (nn.softmax, nn.log_softmax)),
        nn.logsumexp(x, -1),
        nn.softmax(x, where=b),
        jnp.argmax(jnp.where(b, i // 4, -jnp.inf), -1),  # mostly ties
        jnp.argmin(i // 4, -1, keepdims=True),
        jnp.argmax(jnp.full_like(x, -jnp.inf), -1),
        jnp.stack([part.argmax(-1) for part in jnp.split(x, [2], -1)], -1),
    ],
    "reductions": lambda x, i, u, b: [
        *(f(v, axis=1) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.mean, jnp.var) for v in (x, i)),
        *(x.mean(0), x.sum(), x.max(keepdims=True), x[:, :1].sum(1), jnp.linalg.norm(x, axis=1)),
        lax.cumsum(x, 1, reverse=True),
        *(lax.top_k(v, 3) for v in (x, i // 4, u)),  # the second is mostly ties
    ],
    "products": lambda x, i, u, b: [
        jnp.dot(x, TABLE, precision="highest", preferred_element_type=np.float32),
        lax.dot(u, np.ones((6, 2), np.uint8), preferred_element_type=np.int32),
        i @ np.arange(6),
        x @ TABLE[:, 0],
        (TABLE.T @ x.T).T,
        x.T @ x,
        jnp.einsum("bi,bj->bij", x, x),
        jnp.einsum("bi,bi->b", x, x),
        jnp.einsum("bij,jki->bk", x.reshape(-1, 2, 3), TABLE.reshape(3, 4, 2)),
    ],
    "slices": lambda x, i, u, b: [
        *(x[:, 1:4], x[:, 2], x[:, -1], x[:, ::2], x[:, ::-1], x[:, None, 4:], u[..., :2], b[:, 3], x[0]),
        *(x[:, np.array([4, 0, 4])], x.reshape(-1, 2, 3)[:, 1, 1:], lax.slice_in_dim(x, 1, 6, 2, axis=1)),
        *(lax.dynamic_slice_in_dim(x, 5, 3, 1), lax.dynamic_slice(TABLE, (i[0, 0], i[0, 1]), (2, 3))),
        *jnp.split(x, [1, 4], 1),
        *jnp.unstack(i, axis=1),
    ],
    "gathers, in and out of bounds": lambda x, i, u, b: [
        jnp.take(TABLE, i, axis=0),
        jnp.take(TABLE, i[:, 0], axis=1, mode="clip"),
        jnp.take(x, np.array([1, 9]), axis=1),
        jnp.asarray(TABLE)[i, i[:, ::-1]],
        jnp.asarray(TABLE)[u],
        *(jnp.take_along_axis(v, i[:, :2], 1) for v in (x, u, b)),
        x[jnp.arange(x.shape[0]), i[:, 0]],
        jax.vmap(lambda row, at: lax.dynamic_slice(row.reshape(2, 3), (at[0], at[1]), (1, 2)))(x, i),
    ],
    "layout": lambda x, i, u, b: [
        *(x.reshape(-1), x.reshape(-1, 3), x.T, x.reshape(-1, 2, 3).swapaxes(1, 2) + TABLE[:3, :1]),
        *(jnp.flip(u, 1), jnp.flip(x).T, jnp.roll(x, 2, 1), jnp.tile(b, (1, 2)), jnp.repeat(x, 2, 1)),
        *(jnp.stack([x, -x], 1), jnp.concatenate([x, x]), jnp.concatenate([x, jnp.ones_like(x), b], 1)),
        lax.pad(x, 1.5, [(0, 0, 0), (-1, 2, 2)]),
        lax.reshape(x.reshape(-1, 2, 3), x.shape, (0, 2, 1)),
        *(jnp.pad(x, ((0, 0), (2, 1)), mode) for mode in ("edge", "reflect")),
        *(jnp.broadcast_to(TABLE, (x.shape[0], 6, 4)), jnp.zeros_like(i), jnp.arange(x.shape[0]), jnp.eye(3)),
        jnp.broadcast_to(x[:, None], (x.shape[0], 2, 6))[..., None] + 1,
    ],
    "nesting": lambda x, i, u, b: [
        jax.jit(jax.checkpoint(lambda v: doubled(nn.relu(lax.stop_gradient(v) @ TABLE))))(x),
        jax.jit(lambda v: v + jnp.asarray(TABLE)[:, 1])(x),
        jax.grad(lambda v: jnp.tanh(v * v).sum())(x),
        lax.scan(lambda c, t: (c * x[:, 0] + t[0], c + t[1]), x[:, 1], (x.T, TABLE[:, 0]), reverse=True),
        lax.fori_loop(0, 3, lambda n, v: v * 0.5 + n, x),
        lax.switch(i[0, 0], [jnp.sin, jnp.cos, jnp.tanh], x),
        x * jax.scipy.special.gammaln(TABLE[:, 0] + 2),  # has no rule, but is a constant
    ],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_agree_with_jax(name):
    specs = [spec(6, dtype=dtype) for dtype in (np.float32, np.int32, np.uint8, bool)]
    agree(lambda _, *xs: FUNCTIONS[name](*xs), *specs)


def _permute(x, n):
    return x.transpose(0, *np.random.default_rng(n).permutation(range(1, x.ndim)))


def _axis(x, n):
    return 1 + n % (x.ndim - 1)


# Each takes [batch, ...] and a number that picks its axis or sizes. Chains meet the graph's shortcuts.
MOVES = {
    "permute": _permute,
    "flatten": lambda x, n: x.reshape(x.shape[0], -1),
    "new axis": lambda x, n: jnp.expand_dims(x, 1 + n % x.ndim),
    "broadcast": lambda x, n: jnp.broadcast_to(x[:, None], (x.shape[0], 1 + n % 3, *x.shape[1:])),
    "bias": lambda x, n: x - np.arange(x.shape[-1], dtype=x.dtype),
    "centre": lambda x, n: x - x.max(_axis(x, n), keepdims=True),
    "sum": lambda x, n: x[:, None].sum(1 + _axis(x, n), x.dtype),
    "argmax": lambda x, n: x.argmax(_axis(x, n), keepdims=True),
    "relu": lambda x, n: jnp.maximum(x, 0),
    "cast": lambda x, n: (x > 0 if n % 4 == 3 else x).astype(
        [np.float32, np.int32, np.uint8, np.int32][n % 4]
    ),
    "stride": lambda x, n: x[(slice(None),) * _axis(x, n) + (slice(None, None, [2, -1][n % 2]),)],
    "take": lambda x, n: jnp.take(x, np.array([[0, -1]]), _axis(x, n)),
    "join": lambda x, n: jnp.concatenate([x, jnp.ones_like(x), x + x], _axis(x, n)),
    "mirror": lambda x, n: x + _permute(x, n).reshape(x.shape),
    "product": lambda x, n: jnp.tensordot(x, np.ones((x.shape[_axis(x, n)], 2), x.dtype), (_axis(x, n), 0)),
}


@settings(max_examples=60)
@given(
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    moves=st.lists(st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 11)), min_size=2, max_size=6),
)
def test_random_chains_of_operations_agree_with_jax(shape, moves):
    def chain(_, x):
        x = x.astype(np.float32)  # whole numbers, so that rounding breaks no tie
        for name, n in moves:
            x = MOVES[name](x, n)
        return x

    agree(chain, spec(*shape, dtype=np.int32), batch=3)


def test_log1p_and_expm1_keep_small_values():
    x = np.float32([[1e-30, -1e-9, 1e-5, 0.0079, -0.0081, 0.5, -1, np.inf]])
    model = export(lambda w, i, n: {"a": jnp.log1p(i["x"]), "b": jnp.expm1(i["x"])}, (), {"x": spec(8)})
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(session(model).run(None, {"x": x}), [np.log1p(x), np.expm1(x)], rtol=1e-5)


def test_empty_arrays_stay_out_of_the_graph():
    def fn(weights, x):
        memory = jnp.zeros((x.shape[0], 0))
        joined = jnp.concatenate([jnp.tanh(memory), x, x[:, :0]], 1)
        nothing, rest = jnp.split(joined, [0], 1)
        return rest + nothing @ weights + nothing.sum(1, keepdims=True)

    model = agree(fn, spec(3), weights=np.zeros((0, 3), np.float32))
    assert ops(model) == ["Identity"]
    assert not model.graph.initializer


def test_the_boundary_is_as_declared():
    def fn(weights, inputs, noise):
        index = inputs["z"].argmax(-1) + inputs["count"]
        return {
            "version": jnp.array([3.0]),
            "index": index,
            "again": index,
            "bias": weights["bias"],
            "echo": inputs["mask"],
            "none": inputs["memory"],
        }

    inputs = {
        "memory": spec(0),
        "z": spec(3),
        "unused": spec(2, dtype=np.uint8),
        "count": spec(dtype=np.int32),
        "mask": spec(1, dtype=bool),
    }
    runtime = session(export(fn, {"bias": np.float32([7, 8])}, inputs))
    assert [(x.name, x.type, x.shape) for x in runtime.get_inputs()] == [
        ("memory", "tensor(float)", ["batch", 0]),
        ("z", "tensor(float)", ["batch", 3]),
        ("unused", "tensor(uint8)", ["batch", 2]),
        ("count", "tensor(int64)", ["batch"]),
        ("mask", "tensor(bool)", ["batch", 1]),
    ]
    assert [x.name for x in runtime.get_outputs()] == ["version", "index", "again", "bias", "echo", "none"]
    feed = {
        "memory": np.zeros((1, 0), np.float32),
        "z": np.float32([[0, 1, 1]]),
        "unused": np.uint8([[1, 2]]),
        "count": np.int64([10]),
        "mask": np.array([[True]]),
    }
    results = runtime.run(None, feed)
    assert [y.tolist() for y in results] == [[3], [11], [11], [7, 8], [[True]], [[]]]
    assert results[1].dtype == np.int64


def test_a_bad_boundary_is_refused():
    with pytest.raises(pj.UsageError, match="'x' names both an input and an output"):
        lower(lambda w, i, n: i, (), {"x": spec(1)}, {})
    with pytest.raises(pj.UsageError, match="'x' would be float16"):
        lower(lambda w, i, n: {"y": i["x"]}, (), {"x": spec(1, dtype=np.float16)}, {})
    with pytest.raises(pj.UsageError, match="at least one input"):
        lower(lambda w, i, n: {"y": jnp.ones(1)}, (), {}, {})


@pytest.mark.parametrize("fn", [lambda x: x.reshape(len(x), -1), lambda x: x if x.shape[0] > 1 else -x])
def test_code_that_needs_the_batch_size_as_a_number_is_named(fn):
    with pytest.raises(pj.UsageError, match=r"(?s)test_convert\.py:\d+.*write x\.shape\[0\]"):
        lower(lambda w, i, n: {"y": fn(i["x"])}, (), {"x": spec(4)}, {})


def test_the_graph_has_no_needless_node():
    def mlp(x):
        logits = nn.Dense(2)(nn.relu(nn.Dense(4)(x)))
        jnp.sort(logits)  # has no rule, but nothing needs it
        return logits.argmax(-1), nn.softmax(logits)

    model = agree_module(Fn(mlp), spec(3))
    assert " ".join(ops(model)) == "MatMul Add Relu MatMul Add ArgMax ReduceMax Sub Exp ReduceSum Div"
    assert "params.Dense_0.kernel" in [tensor.name for tensor in model.graph.initializer]

    model = agree_module(Fn(cnn), spec(11, 9, 3, dtype=np.uint8))
    weights = {tensor.name for tensor in model.graph.initializer}
    layers = " ".join(node.op_type for node in model.graph.node if node.input[0] not in weights)
    assert layers == "Cast Div Transpose Conv Add Relu Conv Add Relu MaxPool Transpose Reshape MatMul Add"


def test_noise_is_fresh_independent_and_rightly_distributed():
    noise = {
        "u": NoiseSpec("uniform", 2),
        "v": NoiseSpec("uniform", 2),
        "m": NoiseSpec("normal", 2),
        "n": NoiseSpec("normal", 2),
    }
    ort.set_seed(0)
    model = export(lambda w, i, draws: {name: 2 * x for name, x in draws.items()}, (), {"x": spec()}, noise)
    assert not any(attribute.name == "seed" for node in model.graph.node for attribute in node.attribute)
    runtime, feed = session(model), {"x": np.zeros(20_000, np.float32)}
    draws = np.concatenate([*runtime.run(None, feed), *runtime.run(None, feed)], 1) / 2  # [rows, 16]

    assert np.abs(np.corrcoef(draws.T) - np.eye(16)).max() < 0.03
    uniform, normal = draws[:, :4], draws[:, 4:8]
    assert uniform.min() >= 0 and uniform.max() < 1
    np.testing.assert_allclose(np.quantile(uniform, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.01)
    np.testing.assert_allclose(np.quantile(normal, [0.025, 0.5, 0.8413]), [-1.96, 0, 1], atol=0.04)
    assert runtime.run(["n"], {"x": np.zeros(1, np.float32)})[0].shape == (1, 2)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: jax.jit(jnp.cbrt)(x) + 1, "'cbrt'"),
        (lambda x: lax.scan(lambda c, t: (c, jnp.cbrt(t)), 0, x.T)[1], "'cbrt'"),
        (lambda x: lax.cond(x.sum() > 0, jnp.cbrt, jnp.sin, x), "'cbrt'"),
        (lambda x: lax.while_loop(lambda v: v.sum() < 9, jnp.exp, x), "'while'"),
        (lambda x: x.astype(jnp.bfloat16).astype(np.float32), "'convert_element_type' on bfloat16"),
        (lambda x: x.astype(np.int32) & 5, "'and' on the bits of int32"),
        (lambda x: lax.fori_loop(0, 129, lambda _, v: jnp.sin(v), x), "'scan' over 129 steps"),
        (lambda x: lax.map(jnp.sin, x), "'scan' over batch steps"),
        (lambda x: lax.slice_in_dim(x, 1, None), "'slice' on a part of the batch axis"),
        (
            lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2), (1, 1), "VALID", None, (1, 2)),
            "with dilation",
        ),
        (lambda x: x + jax.random.normal(jax.random.key(0), (4,)), "'random_"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(fn, words):
    with pytest.raises(pj.UsageError, match=rf"{words}.*pj\.register_onnx_rule"):
        lower(lambda w, i, n: {"y": fn(i["x"])}, (), {"x": spec(4)}, {})


@pytest.fixture
def register():
    yield pj.register_onnx_rule
    rules.REGISTERED.clear()


def test_users_rules_add_and_replace_primitives(register):
    def cbrt(op, x, **params):
        assert (x.shape, x.dtype) == ((None, 4), np.float32)
        return op("Mul", op("Sign", x), op("Pow", op("Abs", x), 1 / 3))

    register("cbrt", cbrt)
    register("top_k", lambda op, x, *, k, axis, **_: op("TopK", x, [k], axis=axis, outputs=2))
    register("neg", lambda op, x: op("Reshape", op("Mul", x, -1.0), [-1, 4]))
    model = agree(lambda _, x: [lax.top_k(jnp.cbrt(x), 2), (-x).reshape(-1, 2, 2) + 1], spec(4))
    assert "Neg" not in ops(model)


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda op, x, **_: op("Gelu", x), "Gelu"),  # not in opset 15
        (lambda op, x, **_: op("Pow", x), "input size 1"),
        (lambda op, x, **_: op("Add", x, 1), "inconsistent type"),
        (lambda op, x, **_: op("Transpose", x), r"returned \[float32\[4, None\]\], but must"),
        (lambda op, x, **_: op("IsNaN", x), "returned .bool"),
        (lambda op, x, **_: None, "returned .None"),
    ],
)
def test_a_mistaken_rule_is_refused(register, rule, words):
    register("cbrt", rule)
    with pytest.raises(pj.UsageError, match=f"(?s)rule for 'cbrt'.*{words}"):
        lower(lambda w, i, n: {"y": jnp.cbrt(i["x"])}, (), {"x": spec(4)}, {})


def test_a_rule_is_registered_by_name(register):
    with pytest.raises(pj.UsageError, match="a primitive's name and a function"):
        register(lax.cbrt_p, lambda op, x: x)
