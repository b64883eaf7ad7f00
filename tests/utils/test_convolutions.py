import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.testing import assert_allclose

from ppo_jax.utils.convolutions import with_channels_last
from tests.policy.cases import quickly


def loss(kernels, x):
    x = nn.relu(lax.conv(x, kernels[0], (2, 1), "SAME"))
    x = lax.conv_general_dilated(x, kernels[1], (1, 2), "VALID", rhs_dilation=(2, 1), feature_group_count=2)
    return jnp.square(lax.conv(x[:, :, 0], kernels[2], (1,), "SAME")).mean()


def test_reordered_convolutions_give_the_same_gradient():
    rng = np.random.default_rng(0)
    kernels = [rng.standard_normal(shape) for shape in [(4, 3, 3, 2), (6, 2, 2, 2), (5, 6, 3)]]
    x, reordered = rng.standard_normal((2, 3, 9, 8)), with_channels_last(jax.grad(loss))
    for found, expected in zip(
        quickly(reordered)(kernels, x), quickly(jax.grad(loss))(kernels, x), strict=True
    ):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-4)

    equations = jax.make_jaxpr(reordered)(kernels, x).eqns
    orders = {
        eqn.params["dimension_numbers"] for eqn in equations if eqn.primitive is lax.conv_general_dilated_p
    }
    assert orders == {
        lax.conv_dimension_numbers(x.shape, x.shape, ("NHWC", "HWIO", "NHWC")),
        lax.conv_dimension_numbers(x.shape[1:], x.shape[1:], ("NWC", "WIO", "NWC")),
    }
