"""What a step's info says, in the forms that single and vector environments give it.

A vector env gives a list with each env's info, or one dict of columns. Beside a column `key` there
may be a mask `_key`, which says which envs gave a value.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from . import _arrays
from ._errors import SchemaError
from ._ragged import Ragged
from ._rows import member, members, row_of

Mask: TypeAlias = npt.NDArray[np.bool_]

# The names of Gymnasium, of Gymnasium before 1.0, and of Stable-Baselines3.
_FINAL_OBS = ("final_obs", "final_observation", "terminal_observation")
_FINAL_KEYS = (*_FINAL_OBS, "final_info")


def final_obs(info: Any, row: int | None = None, varying: Collection[str] = ()) -> Any:
    """The last observation of an episode that has ended, or None if the env gave none.

    `varying` has the keys of the observation that vary in length.
    """
    try:
        if row is not None and _is_list(info):
            info, row = info[row], None
        for name in _FINAL_OBS:
            obs = member(info, name)
            if obs is not None and row is not None:
                mask = member(info, f"_{name}")
                obs = row_of(obs, row, varying) if mask is None or mask[row] else None
            if obs is not None:
                return obs
    except (IndexError, KeyError, TypeError) as error:
        raise SchemaError(
            f"the episode in row {row} ended, and the info's final_obs has no such row ({error}); "
            "give a row for each env of the step"
        ) from None
    return None


def ended(terminated: Any, truncated: Any) -> Mask:
    """Which of a vector env's episodes have ended."""
    flags: Mask = np.logical_or(_arrays.to_numpy(terminated), _arrays.to_numpy(truncated))
    return flags.ravel()


def own_info(info: Any) -> Any:
    """The info of an episode's last step. An env that has reset itself keeps it in `final_info`."""
    own = members(member(info, "final_info"))
    return info if own is None else {key: info[key] for key in _FINAL_KEYS if key in info} | own


def own_infos(infos: Any, ended: Mask, keys: Collection[str] | None = None) -> Any:
    """`own_info` for a vector env, in the form of `infos`. Only the given `keys` need be right."""
    if _is_list(infos):
        return [own_info(info) if end else info for info, end in zip(infos, ended, strict=True)]
    finals, has_final = column(infos, ["final_info"], len(ended))
    if not (rows := ended & has_final).any():
        return infos
    own = _by_key(finals) if _is_list(finals) else members(finals) or {}
    names = [name for name in {**infos, **own} if name not in _FINAL_KEYS]
    return _merged(infos, own, rows, [name for name in names if keys is None or name in keys])


def _merged(infos: Any, own: Any, rows: Mask, names: Collection[Any]) -> dict[Any, Any]:
    """`infos`, in which `rows` of the columns with these names come from `own`."""
    merged = members(infos) or {}
    for name in names:
        if _is_mask(name, names):
            continue
        (old, had), (new, has) = column(infos, [name], len(rows)), column(own, [name], len(rows))
        if members(old) is not None or members(new) is not None:
            old, new = (_by_key(it) if _is_list(it) else members(it) or {} for it in (old, new))
            merged[name] = _merged(old, new, rows, {**old, **new})
        elif _has_rows(new, len(rows)):
            merged[name] = replaced(old, new, rows & has) if _has_rows(old, len(rows)) else new
        if name in merged:
            merged[f"_{name}"] = np.where(rows, has, had)
    return merged


def _by_key(infos: Sequence[Any]) -> dict[Any, Any]:
    """A list of infos as columns, with None where one lacks the key."""
    rows = [members(info) or {} for info in infos]
    keys = {key: None for row in rows for key in row}
    return {key: [row.get(key) for row in rows] for key in keys}


def lookup(info: Any, path: Sequence[Any]) -> Any:
    """The value at `path` in one env's info, or None."""
    for name in path:
        info = member(info, name)
    return info


def column(infos: Any, path: Sequence[Any], rows: int) -> tuple[Any, Mask]:
    """The values at `path` in a vector env's infos, and which of the envs gave one."""
    given = np.ones(rows, bool)
    for depth, name in enumerate(path):
        # Within a dict, a tuple is a group of columns.
        if _is_list(infos) and (depth == 0 or not isinstance(infos, tuple)):
            infos = [lookup(info, path[depth:]) for info in infos]
            break
        infos, mask = member(infos, name), member(infos, f"_{name}")
        if mask is not None and _has_rows(mask, rows):
            given &= _arrays.to_numpy(mask).astype(bool)
    if _is_list(infos) and not isinstance(infos, tuple) and len(infos) == rows:
        given &= np.array([value is not None for value in infos], bool)
    return infos, given & (infos is not None)


def replaced(values: Any, others: Any, rows: Mask) -> Any:
    """A copy of the column `values`, with `rows` from `others`."""
    if not (_is_list(values) or _is_list(others)):
        own, other = _arrays.to_numpy(values), _arrays.to_numpy(others)
        if own.shape == other.shape:
            return np.where(rows.reshape(-1, *[1] * (own.ndim - 1)), other, own)
    chosen = np.empty(len(rows), object)
    for row, is_other in enumerate(rows):
        chosen[row] = (others if is_other else values)[row]
    return chosen


def filled(key: str, values: Any, given: Mask, is_step: Mask, default: Any = None) -> Any:
    """A column with a value in each row. Rows that become no step may get any."""
    if given.all():
        return values
    if not (gaps := is_step & ~given).any():
        if not _is_list(values):
            return values
        return replaced(values, [values[given.argmax()]] * len(given), ~given)
    if default is None:
        raise missing(key, f"the env in row {gaps.argmax()}")
    if not given.any():
        return np.broadcast_to(default, (len(given), *np.shape(default)))
    like = np.shape(values[given.argmax()])
    if np.size(default) == np.prod(like):
        default = np.reshape(default, like)
    return replaced(values, np.broadcast_to(default, (len(given), *np.shape(default))), ~given)


def missing(key: str, giver: str) -> SchemaError:
    """The refusal of a step that lacks an extra."""
    return SchemaError(
        f"{key!r} is missing: {giver} gave no value for it in this step; give one in every step, "
        f"or tell the recording wrapper what to store then, with defaults={{{key!r}: ...}}"
    )


def without_gaps(extras: Any, is_step: Sequence[bool], path: str = "") -> Any:
    """A vector step's extras without masks, and with a value in the rows that become no step."""
    entries, steps = members(extras), np.asarray(is_step, bool)
    if entries is None:
        return extras
    columns = {}
    for name in entries:
        if _is_mask(name, entries):
            continue
        values, given = column(entries, [name], len(steps))
        if members(values) is not None:
            columns[name] = without_gaps(values, is_step, f"{path}{name}/")
        elif steps.any():
            columns[name] = filled(f"{path}{name}", values, given, steps)
    return columns


def _is_mask(name: Any, names: Collection[Any]) -> bool:
    return isinstance(name, str) and name.startswith("_") and name[1:] in names


def _is_list(value: Any) -> bool:
    """Whether its rows are Python objects."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim > 0
    return isinstance(value, list | tuple | Ragged) and not hasattr(value, "_fields")


def _has_rows(value: Any, rows: int) -> bool:
    shape = (len(value),) if _is_list(value) else getattr(value, "shape", ())
    return tuple(shape[:1]) == (rows,)
