"""Tensors and JAX arrays are stored as the arrays with the same values are."""

import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import stepring as sr

TYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"


def stored(value, shape, dtype="float32"):
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field(shape, dtype)}), 16)
    buffer.writer().add({"x": value})
    return buffer.read().x[0]


def python_calls(work):
    """The names of the package's own Python functions that `work` runs."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("stepring"):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("dtype", TYPES.split())
def test_every_type_arrives_with_its_values(dtype):
    tensor = torch.tensor([[0, 1, 100], [1, 0, 7]]).to(getattr(torch, dtype))
    for field in (dtype, "float64"):
        assert stored(tensor, (2, 3), field).tolist() == tensor.tolist()


BASE = torch.arange(24.0).reshape(4, 6)
VIEWS = {
    "offset": lambda: BASE[2:],
    "transposed": lambda: BASE.T,
    "gaps": lambda: BASE[:, ::2],
    "expanded": lambda: BASE[:1].expand(3, 6),
    "scalar": lambda: BASE[1, 2],
    "empty": lambda: BASE[:0],
    "with a gradient": lambda: BASE.clone().requires_grad_() * 2,
    "parameter": lambda: torch.nn.Parameter(BASE),
    "negated by a flag": lambda: torch.tensor([1 + 2j]).conj().imag,
    "eight bits": lambda: BASE[:1].to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_its_own_values(view):
    tensor = VIEWS[view]()
    assert stored(tensor, tuple(tensor.shape)).tolist() == tensor.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: BASE.to_sparse(),
        lambda: BASE.to("meta"),
        lambda: BASE * 1j,
        lambda: torch.nested.nested_tensor(list(BASE)),
    ],
)
def test_a_tensor_without_plain_numbers_is_refused_by_its_key(make):
    with pytest.raises(sr.SchemaError, match='"x"'):
        stored(make(), (4, 6))


def test_an_array_that_jax_has_deleted_is_refused_by_its_key():
    array = jnp.ones(3) * 2
    array.delete()
    with pytest.raises(sr.SchemaError, match='"x"'):
        stored(array, 3)


def test_an_object_with_nothing_but_dlpack_is_taken():
    class Lender:
        def __dlpack__(self, **options):
            return BASE.__dlpack__(**options)

        def __dlpack_device__(self):
            return BASE.__dlpack_device__()

    assert stored(Lender(), (4, 6)).tolist() == BASE.tolist()


def stepped(convert):
    """A buffer with one vector step, whose values went through `convert`, and what wrote it."""
    obs = {"joints": sr.Field(3, "float32"), "image": sr.Field(5, "uint8")}
    buffer = sr.create(None, sr.Schema(obs, sr.Field((), "int32")), 100, 5)
    rng = np.random.default_rng(0)
    obs = {
        "joints": rng.random((5, 3), "float32"),
        "image": rng.integers(9, size=(5, 5), dtype="u1"),
    }
    writer = buffer.vector_writer(5, autoreset="next_step")
    writer.reset(obs)
    values = np.arange(5, dtype="int32"), rng.random(5, "float32"), np.arange(5) == 3
    action, reward, flag = map(convert, values)
    obs = {key: convert(value + 1) for key, value in obs.items()}
    calls = python_calls(lambda: writer.step(action, obs, reward, flag, flag))
    return buffer.read().to_dict(), calls


@pytest.mark.parametrize("convert", [torch.from_numpy, jnp.asarray])
def test_a_step_takes_them_without_running_python_code(convert):
    rows, calls = stepped(convert)
    np.testing.assert_equal(rows, stepped(np.asarray)[0])
    # An older torch cannot lend a tensor to C, so Python converts it.
    if convert is jnp.asarray or hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        assert calls == []


def test_the_tensors_of_a_step_leave_their_device_in_one_transfer():
    transfers = []

    class Remote(torch.Tensor):
        """Stands in for a tensor on a GPU, and counts what would wait for one."""

        is_cpu = False

        def cpu(self):
            transfers.append(self.nbytes)
            return self.as_subclass(torch.Tensor).clone()

        def numpy(self, **_):
            return self.cpu().numpy()

    rows, _ = stepped(lambda array: torch.from_numpy(array).as_subclass(Remote))
    np.testing.assert_equal(rows, stepped(np.asarray)[0])
    assert transfers == [5 * (12 + 5 + 4 + 4 + 1)]
