"""Values as users have them are stored exactly, or refused by name."""

import collections
import types

import numpy as np
import pytest

import stepring as sr
from notation import assert_same

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
NUMBERS = ["bool", *INTEGERS, *FLOATS]


def stored(value, shape, dtype):
    buffer = sr.create(None, sr.Schema.table({"cell": sr.Field(shape, dtype)}), 4)
    try:
        buffer.writer().add({"cell": value})
    except sr.SchemaError as error:
        assert "cell" in str(error)
        assert buffer.steps_written == 0
        raise
    column = buffer.read().cell
    assert (column.dtype, column.shape) == (dtype, (1, *shape))
    return column[0]


def extremes(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        info = np.finfo(dtype)
        return np.array([info.min, info.max, info.tiny, -0.0, 1.5, 2, np.inf, np.nan], dtype)
    return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_every_type_keeps_its_bits(dtype):
    values = extremes(dtype)
    assert stored(values, values.shape, dtype).tobytes() == values.tobytes()
    assert stored(values.tolist(), values.shape, dtype).tobytes() == values.tobytes()


def holds(dtype, number):
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            return np.isfinite(np.array(float(number)).astype(dtype)) == np.isfinite(float(number))
    low, high = extremes(dtype)[:2].tolist()
    return np.isfinite(float(number)) and number == int(number) and low <= number <= high


@pytest.mark.parametrize("target", NUMBERS)
def test_a_value_of_any_type_is_stored_if_the_field_can_hold_it(target):
    edges = np.array([2.0**63, 2.0**64, -(2.0**63), 256, -1, 65519, 65520])
    for value in [*edges, *(value for source in NUMBERS for value in extremes(source))]:
        for form, shape in [(value, ()), (value.item(), ()), (np.array([value] * 2), (2,))]:
            if holds(target, value.item()):
                expected = np.full(shape, value).astype(target)
                np.testing.assert_array_equal(stored(form, shape, target), expected)
            else:
                with pytest.raises(sr.SchemaError):
                    stored(form, shape, target)


GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return GRID


FORMS = {
    "fortran": np.asfortranarray(GRID),
    "strided": np.repeat(GRID, 2, axis=1)[:, ::2],
    "reversed": GRID[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": GRID.astype(">f4"),
    "big-endian integers": GRID.astype(">i2"),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1).reshape(2, 3),
    "unaligned doubles": np.frombuffer(b"\0" + GRID.astype("f8").tobytes(), offset=1).reshape(2, 3),
    "long double": GRID.astype(np.longdouble),
    "objects": GRID.astype(object),
    "lists": GRID.tolist(),
    "tuples": ((0, 1, 2), (3, 4, 5)),
    "list of arrays": list(GRID),
    "memoryview": memoryview(GRID),
    "array-like": ArrayLike(),
}


@pytest.mark.parametrize("value", FORMS.values(), ids=FORMS)
def test_every_form_of_an_array_gives_the_same_row(value):
    assert stored(value, (2, 3), "float32").tolist() == GRID.tolist()
    buffer = sr.create(None, sr.Schema.table({"row": sr.Field((3,), "float32")}), 4)
    buffer.writer().extend({"row": value})
    assert buffer.read().row.tolist() == GRID.tolist()


def test_a_broadcast_array_is_stored_in_full():
    assert stored(np.broadcast_to(np.int8(7), (2, 2)), (2, 2), "int8").tolist() == [[7, 7], [7, 7]]


@pytest.mark.parametrize("value", [1, 1.0, True, np.int8(1), np.array(1), np.ones(1), [1]])
@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_every_form_of_a_scalar(value, dtype):
    assert stored(value, (), dtype) == 1


def test_a_column_of_scalars_may_have_an_axis_of_one():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((), "int8")}), 4)
    buffer.writer().extend({"x": [[1], [2]]})
    assert buffer.read().x.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("value", "shape", "dtype"),
    [
        (1.7, (), "uint8"),
        (300, (), "uint8"),
        (1e6, (), "float16"),
        (2**64, (), "uint64"),
        (10**400, (), "float64"),
        ([1, 2**70], (2,), "int64"),
        (1 + 2j, (), "float32"),
        (None, (), "float32"),
        ([1.0, None], (2,), "float32"),
        ("1", (), "int32"),
        (b"1", (), "uint8"),
        ({"a": 1}, (), "int32"),
        (object(), (), "bool"),
        (np.datetime64("2020"), (), "int64"),
        (1, (), "S4"),
        (b"12345", (), "S4"),
        (np.array([b"1", b"12345"]), (2,), "S4"),
        (1, (3,), "int32"),
        ([1, 2], (), "int32"),
        (GRID.T, (2, 3), "float32"),
        (GRID.ravel(), (2, 3), "float32"),
        ([[1, 2], [3]], (2, 2), "int32"),
    ],
    ids=lambda value: str(value)[:12].split(" at ")[0],
)
def test_what_a_field_cannot_hold_is_refused(value, shape, dtype):
    with pytest.raises(sr.SchemaError):
        stored(value, shape, dtype)


@pytest.mark.parametrize("value", [b"ab", "ab", np.bytes_(b"ab"), np.array(b"ab", "S20")])
def test_bytes_are_padded_to_their_width(value):
    assert stored(value, (), "S5") == b"ab"


def test_text_is_stored_as_utf8():
    assert stored(["é", "abc"], (2,), "S3").tolist() == ["é".encode(), b"abc"]
    with pytest.raises(sr.SchemaError):
        stored("éé", (), "S3")


@pytest.fixture
def nested():
    field = sr.Field((), "int8")
    return sr.create(None, sr.Schema.table({"a": {"0": field, "1": field}, "b": field}), 9)


@pytest.mark.parametrize(
    "row",
    [
        {"b": 3, "a": {"1": 2, "0": 1}},
        {"a": (1, 2), "b": 3},
        {"a/0": 1, "a/1": 2, "b": 3},
        collections.OrderedDict(a=types.MappingProxyType({"0": 1, "1": 2}), b=3),
        types.MappingProxyType({"a": sr.Batch({"0": 1, "1": 2}), "b": 3}),
    ],
    ids=["reordered", "tuple", "paths", "mappings", "Batch"],
)
def test_every_form_of_a_nested_row(nested, row):
    nested.writer().add(row)
    expected = {"a/0": np.int8([1]), "a/1": np.int8([2]), "b": np.int8([3])}
    assert_same(nested.sample(1), expected, ignore=["id"])


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"a": {"0": 1}, "b": 3}, "a/1"),
        ({"a": {"0": 1, "1": 2, "2": 3}, "b": 3}, "a/2"),
        ({"a": (1, 2, 3), "b": 3}, "a"),
        ({"a": 1, "b": 3}, "a"),
        ({"a": (1, 2)}, "b"),
        ({"a": (1, 2), "b": 3, "typo": 4}, "typo"),
        ({"a": (1, 2), "b": 3, 77: 4}, "77"),
        (5, "dict"),
    ],
)
def test_a_missing_or_unknown_key_is_named(nested, row, named):
    with pytest.raises(sr.SchemaError, match=rf"\b{named}\b"):
        nested.writer().add(row)
    assert len(nested) == 0


def test_an_array_that_the_env_reuses_is_copied_at_once():
    buffer = sr.create(None, sr.Schema(sr.Field((2,), "int32"), sr.Field((), "int32")), 9)
    obs = np.int32([1, 1])
    with buffer.writer() as writer:
        writer.reset(obs)
        obs += 1
        writer.step(0, obs, 0, False, False)
        obs += 1
    assert (buffer.read().obs.tolist(), buffer.read().next_obs.tolist()) == ([[1, 1]], [[2, 2]])
