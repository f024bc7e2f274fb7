"""The stepring buffer behind a Tianshou adapter: finding it, its slots, and pickling it."""

from __future__ import annotations

from typing import Any

import numpy as np
from tianshou import data

from .. import AlreadyExists, Buffer, Fifo, NotEnoughData, Sampler, SchemaError, _adapters
from .._adapters import Ints
from .._growing import GrowingWriter
from .._lazy_buffer import LazyBuffer
from ._columns import FLAGS, SHARED, LocalColumns, check_changeable, read_only
from ._slots import Slots
from ._stored import SLOT_ARRAYS, Stored, from_first_release

_OPTIONS = ("stack_num", "ignore_obs_next", "save_only_last_obs", "sample_avail")


class Storage(data.ReplayBuffer):  # type: ignore[misc]
    """The part of a buffer that gives slots to steps, whichever process wrote them.

    Tianshou's `_meta` has the columns of this process, by slot: read-only views of a copy of the
    rewards and flags, and `info`, `policy` and any others.
    """

    def __init__(
        self,
        size: int,
        stack_num: int = 1,
        ignore_obs_next: bool = False,
        save_only_last_obs: bool = False,
        sample_avail: bool = False,
        random_seed: int = 42,
        *,
        name: _adapters.Name = None,
        resume: bool = False,
        extra_lanes: int = 0,
        episode_length: int | None = None,
        compression: _adapters.Codecs = None,
        **unknown: Any,
    ) -> None:
        _adapters.refuse_options(
            unknown,
            f"{', '.join(_OPTIONS)}, random_seed, name, resume, extra_lanes, episode_length "
            "and compression",
        )
        size = _adapters.whole_number("size", size, 1)
        stack_num = _adapters.whole_number("stack_num", stack_num, 1)
        rows = LazyBuffer(
            name,
            resume,
            extra_lanes=extra_lanes,
            episode_length=episode_length,
            compression=compression,
        )
        rows.check_name()
        options = (stack_num, ignore_obs_next, save_only_last_obs, sample_avail, random_seed)
        self._set_up(rows, size, vars(self).get("buffer_num", 1) + rows.extra_lanes, options)
        self._catch_up()

    def _set_up(self, rows: LazyBuffer, size: int, lanes: int, options: tuple[Any, ...]) -> None:
        given = set(vars(self))
        self._columns = LocalColumns()
        data.ReplayBuffer.__init__(self, size * lanes, *options)
        self._envs: int = vars(self).get("buffer_num", 1)
        self._rows, self._slots = rows, Slots(size, lanes)
        self._writer: GrowingWriter | None = None
        self._follower: Sampler | None = None
        #: The buffer that the slots are fitted to.
        self._buffer: Buffer | None = None
        #: The arrays of which `_meta` has views, and the view of the rewards.
        self._outcomes: dict[str, Any] = {}
        self._reward_view: Any = None
        #: The slots whose `info` and `policy` ended with an earlier run, if there are any.
        self._lacks_info: Any = None
        #: For each lane, the return, length and first slot of its open episode.
        self._episodes: list[tuple[Any, int, int]] = [(0.0, 0, it * size) for it in range(lanes)]
        #: For each lane, the steps that are known to have no NaN.
        self._checked = np.zeros(lanes, np.int64)
        self._own_attributes = {*vars(self), "_own_attributes"} - given

    @property
    def _meta(self) -> Any:
        return self._columns

    @_meta.setter
    def _meta(self, batch: Any) -> None:
        kept = vars(self._columns)
        for key in (*SHARED, *FLAGS):
            if vars(batch).get(key) is not kept.get(key):
                check_changeable(key)
        self._columns = LocalColumns()
        self._columns.__dict__.update(vars(batch))

    @property
    def subbuffer_edges(self) -> Ints:
        """The first slot of each lane, and then the number of slots."""
        return np.arange(self._slots.lanes + 1) * self._slots.size

    @property
    def last_index(self) -> Ints:
        """The slot of each lane's newest step."""
        return self._slots.at(np.arange(self._slots.lanes), (self._slots.written - 1).clip(0))

    @last_index.setter
    def last_index(self, _: Any) -> None:
        """Tianshou's constructor assigns it; here it follows from the slots."""
        if "_slots" in vars(self):
            raise SchemaError("last_index follows from the steps, and cannot be assigned")

    def __len__(self) -> int:
        return int(self._held().sum())

    def _held(self) -> Ints:
        self._catch_up()
        held = np.minimum(self._slots.written, self._slots.size)
        if self._buffer is not None and (self._rows.is_exposed or self._writer is None):
            return np.minimum(held, _adapters.steps_held(self._buffer, self._slots.size))
        return held

    def _is_lost(self, key: str, slots: Any) -> bool:
        """Whether an earlier run had this column for one of these slots. Zeros would be wrong."""
        lost = self._lacks_info
        return lost is not None and key in ("info", "policy") and bool(lost[slots].any())

    def _own_lanes(self) -> list[int]:
        return [] if self._writer is None else self._writer.writer.lanes

    def _get(self) -> Buffer:
        self._find()
        return self._rows.get()

    def _find(self) -> Buffer | None:
        """The buffer, if there is one yet. Each new one is checked, and the slots fitted to it."""
        if (found := self._rows.find()) is not None and "checked" not in self._rows.cache:
            self._rows.check_size(found, self._slots.size, self._slots.lanes)
            schema, stack = found.schema, self.options["stack_num"]
            stacks = {field.stack for field in _adapters.leaves(schema.obs)}
            if stacks != {stack} or schema.extras or isinstance(schema.reward, dict):
                raise AlreadyExists(
                    f"{str(self._rows.name)!r} holds {schema}, and this buffer needs stacks of "
                    f"{stack}, one reward array and no extras: choose another name, or remove "
                    "that buffer"
                )
            self._rows.check_compression(found, self._rows.compressed)
            self._buffer, self._follower, self._rows.cache["checked"] = found, None, True
            self._slots.fit(found.capacity // found.lanes)
            outcomes = self._outcomes or {key: np.zeros(self.maxsize, bool) for key in FLAGS}
            rewards = outcomes.get("rew", np.zeros((self.maxsize, *schema.reward.shape)))
            self._show(outcomes | {"rew": rewards.astype(schema.reward.dtype, copy=False)})
        return self._buffer

    def _show(self, outcomes: dict[str, Any]) -> None:
        self._outcomes = outcomes
        self._columns.__dict__.update({key: read_only(it) for key, it in outcomes.items()})
        self._reward_view = vars(self._columns)["rew"]

    def _keep_outcomes(self, slots: Ints, reward: Any, terminated: Any, truncated: Any) -> None:
        """Tianshou's n-step returns read these from arrays as long as the buffer."""
        columns = self._outcomes
        columns["rew"][slots] = reward
        columns["terminated"][slots], columns["truncated"][slots] = terminated, truncated
        columns["done"][slots] = np.logical_or(terminated, truncated)

    def _index_run(self, lane: int, ids: Ints, *outcomes: Any) -> None:
        surplus = max(len(ids) - self._slots.size, 0)
        self._slots.written[lane] += surplus
        reward, terminated, truncated = (column[surplus:] for column in outcomes)
        done = np.logical_or(terminated, truncated)
        slots = self._slots.extend(lane, ids[surplus:], done)
        self._keep_outcomes(slots, reward, terminated, truncated)

    def _catch_up(self) -> None:
        """Give slots to the steps that others wrote."""
        is_alone = self._writer is not None and self._envs == self._slots.lanes
        if is_alone or (buffer := self._find()) is None:
            return
        if self._follower is None:
            self._follower = buffer.sampler(
                order=Fifo(partial=True),
                fields=["reward", "terminated", "truncated"],
                lanes=sorted(set(range(buffer.lanes)) - set(self._own_lanes())),
            )
        try:
            steps = self._follower.sample(buffer.capacity)
        except NotEnoughData:
            return
        lanes = self._slots.lane_of(steps.id)
        unseen = steps.id > self._slots.newest[lanes]
        for lane in np.unique(lanes[unseen]):
            run = steps[unseen & (lanes == lane)]
            self._index_run(lane, run.id, run.reward, run.terminated, run.truncated)

    def __getstate__(self) -> Stored:
        self._catch_up()
        return Stored(
            version=3,
            size=self._slots.size,
            lanes=self._slots.lanes,
            options=self.options,
            stack_num=self.stack_num,
            episode_length=self._rows.episode_length,
            compression=self._rows.compression,
            random_state=self._random_state,
            snapshot=self._rows.snapshot(),
            slots={key: getattr(self._slots, key) for key in SLOT_ARRAYS},
            columns=dict(vars(self._columns)),
            lacks_info=self._lacks_info,
            episodes=self._episodes,
            attributes={
                key: it for key, it in vars(self).items() if key not in self._own_attributes
            },
        )

    def __setstate__(self, state: Any) -> None:
        stored: Stored = state if "snapshot" in state else from_first_release(state)
        self.__dict__.update(stored["attributes"])
        rows = LazyBuffer(
            None, episode_length=stored["episode_length"], compression=stored.get("compression")
        )
        rows.restore(stored["snapshot"])
        options = tuple(stored["options"][key] for key in _OPTIONS)
        self._set_up(rows, stored["size"], stored["lanes"], options)
        self.options, self.stack_num = dict(stored["options"]), stored["stack_num"]
        self._random_state, self._lacks_info = stored["random_state"], stored["lacks_info"]
        self._episodes = list(stored["episodes"])
        vars(self._slots).update({key: np.array(it) for key, it in stored["slots"].items()})
        if self._find() is not None:
            self._columns.__dict__.update(stored["columns"])
            self._show({key: np.array(stored["columns"][key]) for key in self._outcomes})
