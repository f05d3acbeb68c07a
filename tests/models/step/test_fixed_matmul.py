"""Matrix products in the one form whose sums have a fixed order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import run_python

from tensorspan.models._step.fixed_matmul import with_fixed_matmuls
from tensorspan.models._step.runtime import compiler_options

SIZES = {"b": 2, "c": 3, "m": 5, "k": 7, "l": 4, "n": 6, "z": 0}
FORMS = ["mk,kn", "km,kn", "mk,nk->nm", "k,kn", "mk,k", "k,k", "m,n", "mz,zn", "mkl,lnk"]
BATCHED = ["bmk,bkn->bmn", "kbm,nkb->nmb", "bk,bk->b", "bk,bkn->bn", "bcmk,cbnk->bcmn"]


def fixed(function, *arguments):
    options = compiler_options(jax.devices()[0])
    return jax.jit(lambda *given: with_fixed_matmuls(function, *given), compiler_options=options)(*arguments)


def whole_numbers(*shape, dtype="float32"):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


@pytest.mark.parametrize(("form", "dtype"), [*((form, "float32") for form in FORMS + BATCHED), ("km,kn", "int32")])
def test_every_form_of_product_keeps_its_value(form, dtype):
    factors = [whole_numbers(*map(SIZES.get, axes), dtype=dtype) for axes in form.split("->")[0].split(",")]
    found = fixed(lambda *given: jnp.einsum(form, *given), *factors)
    np.testing.assert_array_equal(np.asarray(found), np.einsum(form, *factors), strict=True)


def test_factors_in_bfloat16_stay_rounded():
    def rounded(x):
        return jnp.matmul(x.astype(jnp.bfloat16), x.astype(jnp.bfloat16), preferred_element_type=jnp.float32)

    np.testing.assert_array_equal(fixed(rounded, np.full((8, 8), 1.001, np.float32)), np.full((8, 8), 8))


def test_products_are_found_in_loops_branches_and_gradients():
    def nested(x):
        def body(carry, is_taken):
            return jax.lax.cond(is_taken, jax.jit(lambda y: y.T @ x), lambda y: y, carry), None

        result, _ = jax.lax.scan(body, x, jnp.array([True, False, True]))
        return result, jax.grad(lambda y: jax.checkpoint(jnp.matmul)(y, y).sum())(x)

    x = whole_numbers(4, 4)
    assert "dot_general" not in str(jax.make_jaxpr(lambda: with_fixed_matmuls(nested, x))())
    result, gradient = fixed(nested, x)
    np.testing.assert_array_equal(result, (x.T @ x).T @ x)
    np.testing.assert_array_equal(gradient, x.sum(axis=1) + x.sum(axis=0)[:, None])


@pytest.mark.slow
def test_long_sums_in_a_gradient_have_the_same_bits_on_any_number_of_threads():
    code = """
        import numpy as np, optax
        from tensorspan import models
        def loss(model, batch, key):
            return ((batch["x"] @ model["first"] @ model["second"]) ** 2).sum(axis=1)
        rng = np.random.default_rng(0)
        model = {"first": rng.random((64, 32), np.float32), "second": rng.random((32, 96), np.float32)}
        trainer = models.Trainer(model, loss, optax.sgd(1.0), lanes=1)
        state, _ = trainer.step(trainer.init(model), trainer.prepare({"x": rng.random((8192, 64), np.float32)}))
        print(models.weights_sha256(state))
    """
    assert run_python(code, PJRT_NPROC="8").stdout == run_python(code, PJRT_NPROC="48").stdout
