"""Tensors and JAX arrays go in and come out as bfloat16."""

import jax.numpy as jnp
import numpy as np
import torch

import stepring as sr


def table(rows):
    buffer = sr.create(None, sr.Schema.from_example({"x": rows[0]}), len(rows))
    with buffer.writer() as writer:
        writer.extend({"x": rows})
    assert buffer.schema.fields["x"] == sr.Field(rows.shape[1:], "bfloat16")
    return buffer


def test_tensors():
    rows = torch.linspace(-1e30, 1e30, 24, requires_grad=True).reshape(4, 6).bfloat16().T
    batch = table(rows).read()
    tensor = batch.to_torch().x
    assert tensor.dtype == torch.bfloat16
    assert torch.equal(tensor, rows)
    assert tensor.data_ptr() == batch.x.ctypes.data
    assert batch.to_torch(dtype=torch.float32).x.dtype == torch.float32


def test_a_batch_is_drawn_into_a_tensor():
    out = torch.zeros(3, 2, dtype=torch.bfloat16)
    table(torch.full((4, 2), 2.5, dtype=torch.bfloat16)).sampler().sample(3, out={"x": out})
    assert (out == 2.5).all()


def test_jax_arrays():
    rows = jnp.linspace(-3, 3, 12, dtype=jnp.bfloat16).reshape(4, 3)
    back = jnp.asarray(table(rows).read().x)
    assert back.dtype == jnp.bfloat16
    np.testing.assert_array_equal(back, rows)
