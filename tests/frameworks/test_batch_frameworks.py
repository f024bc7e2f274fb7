"""Batches and writers with torch tensors, and Batch as a JAX pytree."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import stepring as sr

JAX_CHECK = """
doubled = jax.jit(lambda batch: jax.tree.map(lambda array: 2 * array, batch))(batch)
assert isinstance(doubled.obs, sr.Batch) and doubled.obs.x.tolist() == [2, 4]
assert jax.vmap(lambda row: row.obs.x + row.reward)(batch).tolist() == [4, 6]
assert jax.grad(lambda batch: (batch.obs.x * batch.reward).sum())(batch).reward.tolist() == [1, 2]
paths = [jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(batch)]
assert paths == ["['obs']['x']", "['reward']"] and len(doubled[:1]) == 1
"""
MAKE_BATCH = "import stepring as sr; batch = sr.Batch({'reward': [3., 4.], 'obs/x': [1., 2.]})"


@pytest.mark.parametrize("steps", [("import jax", MAKE_BATCH), (MAKE_BATCH, "import jax")])
def test_jax_takes_a_batch_whichever_was_imported_first(steps):
    subprocess.run([sys.executable, "-c", "\n".join([*steps, JAX_CHECK])], check=True)


def test_to_torch_converts_floats_only_and_shares_what_it_can():
    batch = sr.Batch({"obs": {"x": np.ones(2)}, "action": [1, 2], "tag": [b"a", b"b"]})
    tensors = batch.to_torch(dtype=torch.float16)
    assert (tensors.obs.x.dtype, tensors.action.dtype) == (torch.float16, torch.int64)
    assert tensors.tag is batch.tag
    assert np.shares_memory(tensors.action.numpy(), batch.action)
    assert batch[0].to_torch("meta").action.device.type == "meta"


@pytest.mark.filterwarnings("error")
def test_to_torch_takes_arrays_that_torch_does_not():
    awkward = {
        "read_only": np.frombuffer(bytes([1, 2]), np.uint8),
        "reversed": np.array([2, 1])[::-1],
        "big_endian": np.array([1, 2], ">f4"),
    }
    assert [tensor.tolist() for _, tensor in sr.Batch(awkward).to_torch().items()] == [[1, 2]] * 3


def test_a_batch_of_tensors_works_like_one_of_arrays():
    batch = sr.Batch({"x": torch.arange(4.0, requires_grad=True), "group": np.array([0, 1, 0, 1])})
    assert len(batch[torch.tensor([2])]) == 1
    assert batch.group_by("group")[1].x.tolist() == [1, 3]
    joined = sr.Batch.cat([batch[:1], {"group": [7]}, {"x": [5.0], "y": torch.ones(1, 2)}])
    assert (joined.x.tolist(), joined.y.sum(1).tolist()) == ([0, 0, 5], [0, 0, 2])
    assert joined.x.requires_grad and "torch.float64[3] on cpu" in repr(joined)
    assert sr.Batch(list(batch)).x.tolist() == [0, 1, 2, 3]
    tensors = sr.Batch({"n": torch.zeros(2, dtype=torch.uint8)})
    tensors[1] = {"n": 7}
    with pytest.raises(sr.SchemaError, match="'n'"):
        tensors[0] = {"n": 300}
    assert tensors.n.tolist() == [0, 7]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_writers_take_tensors_and_batches_yield_them(dtype):
    x = torch.tensor([[1.0, 3.0], [2.0, 4.0]], dtype=dtype, requires_grad=True).T
    buffer = sr.create(None, sr.Schema.from_example({"x": x[0]}), 8)
    with buffer.writer() as writer:
        writer.add({"x": x[0]}, priority=x[0, 1])
        writer.extend({"x": x})
    batch = next(buffer.sampler(order=sr.Fifo()).batches(3, prefetch=1, device="cpu"))
    assert isinstance(batch.x, torch.Tensor) and batch.x.tolist() == [[1, 2], [1, 2], [3, 4]]
    assert buffer.update_priorities(batch.id[1:], x[1]) == 2
    assert buffer.read().priority.tolist() == pytest.approx([2, 3, 4])


TORCH_CHECK = """
from torch.utils import _pytree as pytree
tensors = pytree.tree_map(torch.as_tensor, batch)
assert isinstance(tensors.obs, sr.Batch) and isinstance(tensors.obs.x, torch.Tensor)
assert torch.vmap(lambda row: row.obs.x + row.reward)(tensors).tolist() == [4, 6]
assert torch.func.grad(lambda it: (it.obs.x * it.reward).sum())(tensors).reward.tolist() == [1, 2]
batch.tokens = sr.Ragged([[1, 2], [3]])
paths = [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(batch)]
assert paths == ["['obs']['x']", "['reward']", "['tokens'].values", "['tokens'].offsets"]
leaves, spec = pytree.tree_flatten(batch)
assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec
assert pytree.tree_unflatten(leaves, spec).tokens[1].tolist() == [3]
"""


@pytest.mark.parametrize("steps", [("import torch", MAKE_BATCH), (MAKE_BATCH, "import torch")])
def test_torch_takes_a_batch_whichever_was_imported_first(steps):
    subprocess.run([sys.executable, "-c", "\n".join([*steps, TORCH_CHECK])], check=True)


def test_map_arrays_keeps_a_raggeds_offsets_beside_its_values():
    tensors = sr.Batch({"tokens": sr.Ragged([[1, 2], [3]])}).map_arrays(torch.from_numpy)
    assert isinstance(tensors.tokens.offsets, torch.Tensor)
    assert tensors.map_arrays(torch.Tensor.numpy).tokens.offsets.dtype == np.int64


def test_transform_comes_before_the_device():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((), "int64")}), 8)
    buffer.writer().add({"x": 3})
    sampler = buffer.sampler()
    batches = sampler.batches(2, device="cpu", transform=lambda it: {"y": it.x.astype("f4")})
    assert torch.equal(next(batches).y, torch.tensor([3.0, 3.0]))
    with pytest.raises(sr.SchemaError, match="tuple"):
        next(sampler.batches(2, device="cpu", transform=lambda it: (it.x, it.id)))
