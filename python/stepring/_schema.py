"""Field and Schema. The rules live in the core; this flattens nested dicts for it, and back."""

from __future__ import annotations

import dataclasses
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from . import _arrays, _core
from ._batch import Batch
from ._errors import SchemaError
from ._rows import members

_MAX_DEPTH = 16
_MAX_FIELDS = 1024
_IMAGE_AXES = 3
_STEP_KEYS = ("obs", "action", "reward")
_IMPLIED_KEYS = ("next_obs", "terminated", "truncated")
_DEFAULT_TEXT_BYTES = 65_536
_DEFAULTS: dict[str, Any] = {
    "stack": 1,
    "pad": "repeat",
    "mutable": False,
    "compression": None,
    "quality": 90,
    "join_axis": None,
    "max_length": None,
}

Compression: TypeAlias = Literal["lossless", "jpeg"]
Pad: TypeAlias = Literal["repeat", "zero"]
Fields: TypeAlias = "Field | Mapping[str, Fields]"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Field:
    """The shape and type of one value in a step, such as an image or an action.

    Args:
        shape: The shape of one value, with `()` for a scalar. An axis may be 0, except in a reward.
            A first axis of None varies in length, and batches then hold a `Ragged`.
        dtype: bool, an integer of 8 to 64 bits, a float of 16 to 64, bytes of a fixed width such as
            `"S32"`, `"str"` for text, or `"bfloat16"`. The last needs `pip install ml_dtypes`.
            Wider floats are rounded to the nearest bfloat16, batches hold `ml_dtypes` arrays that
            `Batch.to_torch` converts without a copy, snapshots keep every bit, and sums of rewards
            and exports are float32.
        stack: For an observation, the number of newest frames that make it up. `shape` is then that
            of one frame, and each frame is stored once. Batches have an axis of frames before
            `shape`, oldest first. By default there is no stack and no such axis.
        pad: What fills a stack at an episode's start. By default the first frame is repeated, and
            `"zero"` gives zeros.
        mutable: Whether `Buffer.update` can rewrite the field, which doubles its memory. Rewards,
            extras and a table's fields may be mutable. By default a value never changes.
        compression: `"lossless"` for any field, or `"jpeg"` for uint8 images. A compressed field
            cannot be mutable or a reward. By default values are stored as they are.
        quality: The quality of JPEG, from 1 to 100.
        join_axis: The axis of a frame along which a stack is joined, so that three frames of (3,
            84, 84) give (9, 84, 84) with `join_axis=0`. By default the stack has an axis of its
            own.
        max_length: The greatest length of a varying first axis, for which it is required. For text
            it counts bytes of UTF-8, and is 65,536 by default. Text and varying fields cannot be
            rewards, nor be stacked, mutable or compressed.

    Raises:
        SchemaError: The type or an option is not possible. The `Schema` checks how they combine.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]
    stack: int
    pad: Pad
    mutable: bool
    compression: Compression | None
    quality: int
    join_axis: int | None
    max_length: int | None

    def __init__(
        self,
        shape: int | Iterable[int | None],
        dtype: npt.DTypeLike,
        *,
        stack: int = 1,
        pad: Pad = "repeat",
        mutable: bool = False,
        compression: Compression | None = None,
        quality: int = 90,
        join_axis: int | None = None,
        max_length: int | None = None,
    ) -> None:
        if not isinstance(pad, str):
            raise SchemaError(f'pad must be "repeat" or "zero", not {pad!r}')
        axes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
        dtype = _supported_dtype(dtype)
        if max_length is None and dtype.kind == "U":
            max_length = _DEFAULT_TEXT_BYTES
        if max_length is None and any(axis is None for axis in axes):
            raise SchemaError(f"an axis of the shape {axes} varies, so give a max_length")
        self.__dict__.update(
            shape=tuple(
                None if axis is None else _count(axis, "each axis of a shape") for axis in axes
            ),
            dtype=dtype,
            stack=_count(stack, "stack"),
            pad=pad,
            mutable=bool(mutable),
            compression=_codec(compression),
            quality=_count(quality, "quality"),
            join_axis=None if join_axis is None else _axis(join_axis, len(axes)),
            max_length=None if max_length is None else _count(max_length, "max_length"),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles lack the newer options.
        self.__dict__.update(_DEFAULTS | state)

    def __repr__(self) -> str:
        options = "".join(
            f", {name}={getattr(self, name)!r}"
            for name, default in _DEFAULTS.items()
            if getattr(self, name) != default
        )
        return f"Field({self.shape}, {_dtype_name(self.dtype)!r}{options})"


def written_shape(field: Field) -> tuple[int, ...]:
    """The shape in which a writer takes one observation."""
    if field.join_axis is None:
        return (*[field.stack] * (field.stack > 1), *field.shape)
    axes = enumerate(field.shape)
    return tuple(size * field.stack if at == field.join_axis else size for at, size in axes)


def _codec(compression: Any) -> Any:
    if compression is not None and not isinstance(compression, str):
        raise SchemaError(f'compression must be "lossless", "jpeg" or None, not {compression!r}')
    return compression


def _codecs(compression: Any, key: str | None = None) -> list[tuple[str | None, str | None]]:
    """Each codec of a choice with its full key. That of all images has none."""
    if not isinstance(compression, Mapping):
        return [(key, _codec(compression))]
    prefix = "" if key is None else f"{key}/"
    return [it for name, inner in compression.items() for it in _codecs(inner, f"{prefix}{name}")]


def _axis(axis: Any, axes: int) -> int:
    if not hasattr(axis, "__index__") or not -axes <= operator.index(axis) < axes:
        raise SchemaError(f"join_axis is {axis!r}, and a frame has {axes} axes: name one of them")
    return operator.index(axis) % axes


def _count(value: Any, what: str) -> int:
    if not hasattr(value, "__index__") or not 0 <= operator.index(value) < 2**63:
        raise SchemaError(f"{what} must be a whole number that is not negative, not {value!r}")
    return operator.index(value)


def _supported_dtype(dtype: Any) -> np.dtype[Any]:
    refusal = SchemaError(
        f"a field cannot have the type {dtype!r}: use bool, (u)int8 to 64, float16 to 64, "
        'bfloat16, "str", or bytes of a fixed width such as "S32"'
    )
    if dtype is None:
        raise refusal
    if str(dtype) in ("bfloat16", "torch.bfloat16"):
        return _arrays.bfloat16()
    try:
        found: np.dtype[Any] = np.dtype(dtype)
    except (SyntaxError, TypeError, ValueError):
        raise refusal from None
    if found.kind == "U" and not found.itemsize:
        return found
    kind = _arrays.kind_of(found)
    if not ((kind in "biuf" and found.itemsize <= 8) or (kind == "S" and found.itemsize)):
        raise refusal
    return np.dtype(_dtype_name(found))


def _dtype_name(dtype: np.dtype[Any]) -> str:
    return f"S{dtype.itemsize}" if dtype.kind == "S" else dtype.name


_SCALAR_REWARD = Field((), "float32")


class Schema:
    """The keys, shapes and types of a buffer's rows, which are fixed for its life.

    `Schema.from_env` reads them from an environment, and `Schema.table` makes plain rows without
    episodes. `next_obs`, `terminated` and `truncated` come with every other schema. A schema holds
    no Python objects.

    Args:
        obs: A `Field`, or nested dicts of them.
        action: A Field, or nested dicts of them.
        reward: A Field, or nested dicts of them. By default it is one float32. With None there is
            no reward: batches lack the key, `Writer.step` ignores its argument, and returns,
            hindsight and the exports for Tianshou, DI-engine and Minari raise `SchemaError`.
        extras: Further values to store with each step, as a dict of Fields or of nested dicts. Its
            keys become top-level keys of a batch. By default there are none.

    Raises:
        SchemaError: A key has a `/`, or is one that batches add at the top level: `id`, `lane`,
            `episode`, `step`, `priority`, `has_next`, `mask`, `is_first`, `is_last`, `discount`,
            `weight`, `probability` or `source`.
    """

    __slots__ = ("_json",)
    _json: str

    def __init__(
        self,
        obs: Fields,
        action: Fields,
        reward: Fields | None = _SCALAR_REWARD,
        extras: Mapping[str, Fields] | None = None,
    ) -> None:
        extras = {} if extras is None else _top_level(extras, "extras")
        for key in (*_STEP_KEYS, *_IMPLIED_KEYS):
            if key in extras:
                raise SchemaError(f"every step has {key!r} already: give that extra another name")
        rewards = {} if reward is None else {"reward": reward}
        self._json = _encode({"obs": obs, "action": action, **rewards, **extras}, True)

    @classmethod
    def table(cls, fields: Mapping[str, Fields]) -> Schema:
        """Make the schema of plain rows without episodes, from a dict of Fields.

        Write such rows with `Writer.add` or `Writer.extend`. Each counts as one step.
        """
        return cls._from_json(_encode(_top_level(fields, "a table's fields"), False))

    @classmethod
    def from_env(
        cls,
        env: Any,
        *,
        stack: int | Mapping[str, Any] | None = None,
        pad: Pad = "repeat",
        reward: Fields | None = None,
        extras: Mapping[str, Fields] | None = None,
        compression: Compression | Mapping[str, Any] | None = None,
        join_axis: int | None = None,
        max_length: int | None = None,
        obs_info: Mapping[str, Fields] | None = None,
    ) -> Schema:
        """Make the schema from the spaces of a Gymnasium environment.

        A Dict space gives a dict of fields, and a Tuple one with the keys `"0"`, `"1"` and so on. A
        Text space gives text, with room for its longest string.

        Args:
            env: A single or vector env.
            stack: Says that the env returns stacks of so many frames along the first axis, which
                are then stored once each. A dict says so for some keys only. It does not stack for
                you: use a wrapper such as `FrameStackObservation`. By default observations are
                stored whole.
            pad: As in `Field`.
            reward: The reward's Field, or a dict of them. By default it is one float32.
            extras: As in `Schema`.
            compression: `"lossless"` or `"jpeg"` for every image among the observations, which is
                every uint8 field with two axes or more. JPEG would ruin a grid or a mask, so it
                goes only to three-channel images with sides of 32 or more, and the others are coded
                losslessly. A dict such as `{"wrist": "jpeg", "obs/depth": "lossless"}` chooses by
                key instead. By default nothing is compressed.
            join_axis: The axis of a frame along which batches have the `stack` joined. With
                `stack=3, join_axis=0`, an env may give (9, 84, 84) or (3, 3, 84, 84): a frame is
                (3, 84, 84), and batches have (9, 84, 84). A shape of two or three axes that could
                be read either way is refused.
            max_length: The greatest length of a Sequence space, which becomes a field of varying
                length. Its entries must be arrays or numbers. By default such a space is refused.
            obs_info: Fields to add to the observation, which the recording wrappers fill from the
                same keys of the env's info. An observation that is one array then lies under the
                key `observation`.

        Raises:
            SchemaError: A space has no fixed shape or does not fit `stack`, or there is no image to
                compress.
        """
        if stack is None and join_axis is not None:
            raise SchemaError("join_axis needs a stack: give the number of frames as stack")
        obs = _space_fields(_space_of(env, "observation_space"), "obs", max_length)
        obs = obs if stack is None else _unstack(obs, stack, pad, join_axis, "obs")
        return cls(
            _with_info(obs, obs_info),
            _space_fields(_space_of(env, "action_space"), "action", max_length),
            _SCALAR_REWARD if reward is None else reward,
            extras,
        )._compressed(compression)

    def _compressed(self, compression: Any, key: str | None = None) -> Schema:
        """This schema with a codec for its images, or with a dict of codecs by key."""
        for under, codec in _codecs(compression, key):
            self = self._from_json(_core.compress_schema(self._json, under, codec))
        return self

    @classmethod
    def from_example(cls, row: Batch | Mapping[str, Any]) -> Schema:
        """Infer the schema from one row, such as `Writer.add` takes.

        With `obs`, `action` and `next_obs` in it, the schema has episodes; otherwise it is a table.
        Arrays keep their types and Python numbers get NumPy's, except that a reward is float32.
        The type of an observation holds both `obs` and `next_obs`. A `str` is text.
        """
        named = members(row)
        row = _top_level(row if named is None else named, "an example")
        episodic = {"obs", "action", "next_obs"} <= row.keys()
        ignored = {"priority", *(("has_next", *_IMPLIED_KEYS) if episodic else ())}
        # Alone, one of these is the user's own column, which must be refused rather than lost.
        from_read = {"id", "lane", *(("episode", "step") if episodic else ())}
        if from_read <= row.keys():
            ignored |= from_read
        successors = {"obs": row["next_obs"]} if episodic else {}
        fields = {
            key: _example_fields(value, key, episodic and key == "reward", successors.get(key))
            for key, value in row.items()
            if key not in ignored
        }
        if not episodic:
            return cls.table(fields)
        obs, action = fields.pop("obs"), fields.pop("action")
        return cls(obs, action, fields.pop("reward", _SCALAR_REWARD), fields)

    @classmethod
    def _from_json(cls, text: str) -> Schema:
        schema = cls.__new__(cls)
        schema.__setstate__(text)
        return schema

    @property
    def has_episodes(self) -> bool:
        """False for a table."""
        return bool(json.loads(self._json)["episodic"])

    @property
    def fields(self) -> dict[str, Any]:
        """Every field that was declared, in nested dicts with sorted keys."""
        fields: dict[str, Any] = {}
        for entry in json.loads(self._json)["fields"]:
            *parents, last = entry.pop("key").split("/")
            node = fields
            for key in parents:
                node = node.setdefault(key, {})
            node[last] = Field(**entry)
        return fields

    @property
    def obs(self) -> Any:
        """The observation's Field or dict of them; None for a table without that key."""
        return self.fields.get("obs")

    @property
    def action(self) -> Any:
        """The action's Field or dict of them; None for a table without that key."""
        return self.fields.get("action")

    @property
    def reward(self) -> Any:
        """The reward's Field or dict of them; None if there is none."""
        return self.fields.get("reward")

    @property
    def extras(self) -> dict[str, Any]:
        """The fields other than `obs`, `action` and `reward`."""
        return {key: value for key, value in self.fields.items() if key not in _STEP_KEYS}

    def __eq__(self, other: object) -> bool:
        return self._json == other._json if isinstance(other, Schema) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._json)

    def __repr__(self) -> str:
        if not self.has_episodes:
            return f"Schema.table({self.fields})"
        extras = f", extras={self.extras}" if self.extras else ""
        return f"Schema(obs={self.obs}, action={self.action}, reward={self.reward}{extras})"

    def __getstate__(self) -> str:
        return self._json

    def __setstate__(self, text: str) -> None:
        self._json = _core.check_schema(text)


Field.__module__ = Schema.__module__ = "stepring"


def _top_level(value: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise SchemaError(f"{what} must be a dict, not {type(value).__name__}")
    return value


def _children(items: Iterable[tuple[Any, Any]], path: str) -> Iterator[tuple[str, Any, str]]:
    """Each key with its value and its path, after the checks that a flat path would defeat."""
    for key, value in items:
        if not isinstance(key, str) or "/" in key or not key:
            place = f" in {path!r}" if path else ""
            raise SchemaError(f'{key!r}{place} cannot be a key: use a non-empty string without "/"')
        child = f"{path}/{key}" if path else key
        if child.count("/") >= _MAX_DEPTH:
            raise SchemaError(
                f"{child!r} is nested more than {_MAX_DEPTH} deep, or a dict contains itself: "
                "flatten it"
            )
        yield key, value, child


def _flatten(fields: Any, path: str) -> Iterator[dict[str, Any]]:
    if isinstance(fields, Field):
        yield {"key": path, **vars(fields), "dtype": _dtype_name(fields.dtype)}
    elif not isinstance(fields, Mapping):
        raise SchemaError(
            f"{path!r} must be a Field or a dict of them, not {type(fields).__name__}"
        )
    elif not fields:
        raise SchemaError(f"{repr(path) if path else 'the table'} has no fields: give at least one")
    else:
        for _, value, child in _children(fields.items(), path):
            yield from _flatten(value, child)


def _encode(fields: Mapping[str, Any], episodic: bool) -> str:
    # One too many is enough to be refused. Dicts that share their parts can spell out billions.
    flat = list(itertools.islice(_flatten(fields, ""), _MAX_FIELDS + 1))
    return _core.check_schema(json.dumps({"episodic": episodic, "fields": flat}))


def _numbered(values: Iterable[Any]) -> dict[str, Any]:
    return {str(place): value for place, value in enumerate(values)}


def _space_of(env: Any, name: str) -> Any:
    for attribute in (f"single_{name}", name):
        if hasattr(env, attribute):
            return getattr(env, attribute)
    raise SchemaError(f"{type(env).__name__} has no {name}: pass a Gymnasium environment")


def _space_fields(space: Any, path: str, max_length: int | None = None) -> Any:
    # By name, so that Gymnasium need not be imported.
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if kinds & {"Dict", "Tuple"}:
        spaces = space.spaces if "Dict" in kinds else _numbered(space.spaces)
        children = _children(spaces.items(), path)
        fields = {key: _space_fields(value, child, max_length) for key, value, child in children}
        # An empty Dict or Tuple has nothing to store.
        return {key: inner for key, inner in fields.items() if inner != {}}
    if "Text" in kinds:
        widest = max((len(character.encode()) for character in space.character_set), default=1)
        return Field((), "str", max_length=max(space.max_length * widest, 1))
    if "Sequence" in kinds:
        return _sequence_field(space.feature_space, path, max_length)
    if getattr(space, "shape", None) is None or getattr(space, "dtype", None) is None:
        raise SchemaError(
            f"{path!r} is a {type(space).__name__}, not a space of fixed shape: "
            "pad it with a wrapper, or declare the Fields yourself"
        )
    return Field(space.shape, space.dtype)


def _with_info(obs: Any, obs_info: Mapping[str, Fields] | None) -> Any:
    """The fields of an env's observation, and beside them those that come from its info."""
    if obs_info is None or not _top_level(obs_info, "obs_info"):
        return obs
    own = {"observation": obs} if isinstance(obs, Field) else obs
    if clashes := sorted(own.keys() & obs_info.keys()):
        raise SchemaError(f"the observation has {clashes} already: leave them out of obs_info")
    return {**own, **obs_info}


def _sequence_field(entry_space: Any, path: str, max_length: int | None) -> Field:
    if max_length is None:
        raise SchemaError(f"{path!r} is a Sequence, whose length varies: give a max_length")
    entry = _space_fields(entry_space, path, max_length)
    if not isinstance(entry, Field) or entry.max_length is not None:
        raise SchemaError(
            f"{path!r} is a Sequence of {type(entry_space).__name__}, and a field that varies in "
            "length has entries of one shape: flatten them with a wrapper"
        )
    return Field((None, *entry.shape), entry.dtype, max_length=max_length)


def _unstack(fields: Any, stack: Any, pad: Pad, join_axis: int | None, path: str) -> Any:
    """Turn the first axis, or `join_axis`, of the fields that `stack` names into frames."""
    if isinstance(stack, Mapping):
        for key, depth in stack.items():
            first, _, rest = str(key).partition("/")
            if isinstance(fields, Field) or first not in fields:
                raise SchemaError(f"stack names {key!r}, but {path!r} has no such key")
            inner = {rest: depth} if rest else depth
            fields = fields | {
                first: _unstack(fields[first], inner, pad, join_axis, f"{path}/{first}")
            }
        return fields
    if not isinstance(fields, Field):
        return _unstack(fields, dict.fromkeys(fields, stack), pad, join_axis, path)
    if _count(stack, "stack") == 1:
        return fields
    if join_axis is not None:
        frame = _frame_to_join(fields.shape, stack, join_axis, path)
        return Field(frame, fields.dtype, stack=stack, pad=pad, join_axis=join_axis)
    if fields.shape[:1] != (stack,):
        raise SchemaError(
            f"{path!r} has shape {fields.shape}, which is not a stack of {stack} along the first "
            "axis: give join_axis if the env joins its frames along an axis of theirs, stack the "
            "frames with a wrapper, or name the stacked keys in a dict"
        )
    return Field(fields.shape[1:], fields.dtype, stack=stack, pad=pad)


def _frame_to_join(shape: tuple[Any, ...], stack: int, join_axis: int, path: str) -> list[int]:
    """The shape of one frame of an env's observation, whose frames may be joined already."""
    may_be_apart = len(shape) > 1 and shape[0] == stack
    if may_be_apart and len(shape) > _IMAGE_AXES:
        return list(shape[1:])
    frame, axis = list(shape), _axis(join_axis, len(shape))
    if may_be_apart and (len(shape), shape[axis]) != (_IMAGE_AXES, stack):
        raise SchemaError(
            f"{path!r} has shape {shape}, which may be {stack} frames along the first axis or "
            f"{stack} joined along axis {join_axis}: leave out join_axis, or declare the Field "
            "yourself with the shape of one frame"
        )
    if not stack or frame[axis] is None or frame[axis] % stack:
        raise SchemaError(
            f"{path!r} has shape {shape}, whose axis {join_axis} is not {stack} frames "
            "joined: name the right axis, or name the stacked keys in a dict"
        )
    frame[axis] //= stack
    return frame


def _example_members(value: Any) -> dict[Any, Any] | None:
    named = members(value)
    return _numbered(value) if named is None and isinstance(value, tuple) else named


def _example_fields(value: Any, path: str, is_reward: bool, successor: Any = None) -> Any:
    if (entries := _example_members(value)) is not None:
        successors = _example_members(successor) or {}
        return {
            key: _example_fields(inner, child, is_reward, successors.get(key))
            for key, inner, child in _children(entries.items(), str(path))
        }
    try:
        array = _arrays.to_stored(value)
        if not array.ndim and isinstance(array.item(), str):
            return Field((), "str")
        untyped_reward = is_reward and not hasattr(value, "dtype") and array.dtype.kind in "biuf"
        return Field(array.shape, "float32" if untyped_reward else _type_of_both(array, successor))
    except (TypeError, ValueError) as error:
        raise SchemaError(f"{path!r}: {error}") from None


def _type_of_both(first: npt.NDArray[Any], successor: Any) -> np.dtype[Any]:
    """A type for an observation and its successor: many envs reset to zeros of another type."""
    later = _arrays.to_stored(successor)
    kinds = _arrays.kind_of(first.dtype) + _arrays.kind_of(later.dtype)
    if kinds != "SS" and not set(kinds) <= set("biuf"):
        return first.dtype
    # Python's numbers have no width of their own.
    if not hasattr(successor, "dtype") and (kinds[0] == "f" or _fits(later, first.dtype, "iu")):
        return first.dtype
    if _fits(first, later.dtype, "f"):
        return later.dtype
    if first.dtype == later.dtype:
        return first.dtype
    # NumPy does not know what holds both bfloat16 and every other type.
    one, other = (
        np.float32 if _arrays.is_bfloat16(it.dtype) else it.dtype for it in (first, later)
    )
    return np.promote_types(one, other)


def _fits(array: npt.NDArray[Any], dtype: np.dtype[Any], kinds: str) -> bool:
    """Whether `array` has whole numbers, and `dtype` is of one of these kinds and holds them."""
    with np.errstate(over="ignore"):
        is_whole = array.dtype.kind in "biu" and _arrays.kind_of(dtype) in kinds
        return is_whole and bool((array.astype(dtype) == array).all())
