"""What a sampler draws, and in which order. A buffer checks these when it makes the sampler."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal


@dataclass(frozen=True)
class Transitions:
    """A step, from step `min_step` of its episode on.

    With `gamma`, which `n_step` > 1 needs, an item covers up to `n_step` steps, fewer only at an
    episode's end. `reward` is their discounted sum; `next_obs`, the flags and the extras in
    `from_last` are the last step's; `discount` is gamma to the number of steps, or 0 if terminated.
    """

    _kind: ClassVar[str] = "transitions"
    n_step: int = 1
    gamma: float | None = None
    _: KW_ONLY
    min_step: int = 0
    from_last: Sequence[str] = ()


@dataclass(frozen=True)
class Sequences:
    """`burn_in + length` consecutive steps, as [n, T, ...], with `mask` and `is_first`.

    The `length` part begins at a multiple of `stride` in its episode and lies in it, unless `pad`
    lets it run past the end or `cross_episodes` into the next. Padding is zero, with id -1.
    A stride within episodes needs `pad` to be chosen: False leaves out most episodes' last steps.
    `closing_rows` gives final observations rows of their own, in place of `next_obs`.
    `first_only` gives those keys for the first real step alone. `previous` adds those keys of the
    step before each row, as `batch.previous.action`; they are zero at an episode's first step.

    With `gamma`, each step has the `reward`, `discount`, flags and `next_obs` that `Transitions`
    gives it, also where the return reaches past the sequence. With closing rows, `next_row` takes
    the place of `next_obs`: it is the row of that observation, which may be T or more.
    """

    _kind: ClassVar[str] = "sequences"
    length: int
    _: KW_ONLY
    burn_in: int = 0
    stride: int = 1
    pad: bool | None = None
    cross_episodes: bool = False
    closing_rows: Literal["rlds", "dreamer"] | None = None
    first_only: Sequence[str] = ()
    previous: Sequence[str] = ()
    n_step: int = 1
    gamma: float | None = None


@dataclass(frozen=True)
class Episodes:
    """An episode held from its reset to its terminated or truncated step, with `mask`.

    It is padded to the longest in the batch or to `max_length`, which leaves out longer ones.
    `closing_rows` gives the final observation one row more, as it does in `Sequences`.
    """

    _kind: ClassVar[str] = "episodes"
    max_length: int | None = None
    _: KW_ONLY
    closing_rows: Literal["rlds", "dreamer"] | None = None


@dataclass(frozen=True)
class Windows:
    """A step, with the keys or groups in `offsets` taken from the steps before and after it.

    Those keys come as [n, len(offsets), ...], and the others are the step's own. There is no
    `next_obs` unless it is named. Outside the episode, "repeat" repeats its first or last step,
    "zero" gives zeros, and None leaves such items out. `batch.mask` has the keys of `offsets`, and
    is false for padding. An item waits for later steps while its episode is open, and is not
    eligible once a step back to its earliest offset is gone.
    """

    _kind: ClassVar[str] = "windows"
    offsets: Mapping[str, Iterable[int] | Mapping[str, Any]]
    _: KW_ONLY
    pad: Literal["repeat", "zero"] | None = "repeat"


@dataclass(frozen=True)
class Uniform:
    """Every eligible item alike, however uneven the lanes."""

    _kind: ClassVar[str] = "uniform"
    replace: bool = True


@dataclass(frozen=True)
class Prioritized:
    """In proportion to priority^alpha, which gives `probability`.

    `weight` is probability^-beta, over the largest in the batch or among all eligible items.
    """

    _kind: ClassVar[str] = "prioritized"
    alpha: float = 0.6
    beta: float = 0.4
    _: KW_ONLY
    replace: bool = True
    normalize: Literal["batch", "buffer"] = "batch"


@dataclass(frozen=True)
class Fifo:
    """Each item once, oldest first within a lane. `partial` allows short batches.

    The position is the sampler's own. In a queue it is the buffer's, so each item goes to one of
    all Fifo samplers, and a batch is also short when every live writer is waiting for room.
    """

    _kind: ClassVar[str] = "fifo"
    partial: bool = False


@dataclass(frozen=True)
class Epochs:
    """In passes over the items eligible when the pass began. A pass's last batch may be short.

    With `share=(rank, world)`, samplers that have one seed deal each pass out among them. All get
    the same number of batches, for which a few items repeat. `drop_last` instead leaves out the
    last batch, unless it is whole in every share.
    """

    _kind: ClassVar[str] = "epochs"
    shuffle: bool = True
    _: KW_ONLY
    share: tuple[int, int] | None = None
    drop_last: bool = False


@dataclass(frozen=True)
class RateLimit:
    """Keeps the items drawn within `tolerance` of `samples_per_insert` times the steps written.

    It holds over all processes, from a sampler's first batch until the last such sampler is gone.
    Writers wait when they are ahead. A sampler that is ahead has too little data, unless no
    writer is alive. With `writers_wait=False`, as for a robot, only samplers are held back.
    """

    _kind: ClassVar[str] = "rate_limit"
    samples_per_insert: float
    tolerance: float
    _: KW_ONLY
    writers_wait: bool = True


@dataclass(frozen=True)
class Hindsight:
    """Gives k of every k + 1 items a goal that their episode achieved, and the rewards for it.

    `reward(achieved, desired)` is called once a batch, with rows of goals, and gives a reward for
    each row. `achieved` and `desired` are keys within `obs`. Only the batch changes.

    `terminated` is called as `reward` is, and says whether the new goal ends the episode. The flag
    and `discount` follow it, and an n-step return stops there. Without it they stay as written.
    """

    _kind: ClassVar[str] = "hindsight"
    reward: Callable[[Any, Any], Any]
    terminated: Callable[[Any, Any], Any] | None = None
    _: KW_ONLY
    goals: Literal["future", "final", "episode"] = "future"
    k: float = 4
    achieved: str = "achieved_goal"
    desired: str = "desired_goal"


Unit = Transitions | Sequences | Episodes | Windows
Order = Uniform | Prioritized | Fifo | Epochs
