"""What a sampler draws, and in which order. A buffer checks these when it makes the sampler."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal


@dataclass(frozen=True)
class Transitions:
    """The unit whose item is one step: `obs`, `action`, `reward`, `next_obs` and the two flags.

    A step whose successor is unknown (`has_next` is false) is left out, unless it is terminated or
    the sampler's `fields` have no `next_obs`.

    Args:
        n_step: The number of steps that an item covers, or fewer at an episode's end. `reward` is
            then their discounted sum, as float32 unless the field is float64, and `next_obs` and
            the flags are the last step's. More than 1 needs `gamma`.
        gamma: The discount factor. With it, a batch has `discount`: gamma to the power of the steps
            covered, or 0 if the episode terminated. The target is then always `reward + discount *
            V(next_obs)`. By default a batch has no `discount`.
        min_step: Leaves out so many steps at the start of each episode. By default, none.
        from_last: The extras to take from the last step covered. By default all are the first's.
    """

    _kind: ClassVar[str] = "transitions"
    n_step: int = 1
    gamma: float | None = None
    _: KW_ONLY
    min_step: int = 0
    from_last: Sequence[str] = ()


@dataclass(frozen=True)
class Sequences:
    """The unit whose item is `burn_in + length` consecutive steps, in arrays of [n, T, ...].

    A batch also has `mask`, which is true for real rows, and `is_first`, which is true at an
    episode's first step. Padding is zero, and its id is -1.

    Args:
        length: The number of steps to learn from.
        burn_in: The number of earlier steps to put in front, by default none. Those before the
            episode's start are padding. A sequence whose burn-in was overwritten is not drawn.
        stride: The `length` part begins at a multiple of this within its episode. By default it may
            begin at any step.
        pad: Whether a sequence may run past its episode's end, and is padded there. By default it
            may not, so an episode shorter than `length` is never drawn. With a `stride` within
            episodes you must choose, because False leaves out the last steps of most episodes.
        cross_episodes: Whether a sequence may run on into its lane's next episode. `stride` then
            counts the lane's steps, while `length` counts closing rows too. With closing rows,
            every step is in a sequence only if the stride is at most half the length, and `Fifo`
            refuses one between that and the length. By default a sequence stays in one episode.
        closing_rows: By default a batch has `next_obs`. With `"rlds"` it has none, and an episode's
            final observation is one more row, with `is_last` and `mask` set and id -1. `"dreamer"`
            also moves `reward` and the flags to the row of the observation that they came with.
            Padded sequences that do not overlap (`stride >= length`, and `stride > 1`) may leave
            that row over, when the episode's length is a multiple of the stride. It then gets a
            sequence to itself, with no step after the burn-in and the last step's priority.
        first_only: The keys to give for the first real step alone, as [n, ...], such as a recurrent
            state. By default every key has an axis of time.
        previous: The keys to add from the step before each row, as `batch.previous.action`. They
            are zero at an episode's first step. The step before the sequence must still be held.
        n_step: As in `Transitions`, for each step of the sequence. It needs `gamma`.
        gamma: Gives each step the `reward`, `discount`, flags and `next_obs` of a transition, also
            where its return reaches past the sequence. With `"rlds"`, `next_row` takes the place of
            `next_obs`: it is the row of that observation, which may be T or more. It is refused
            with `"dreamer"` and with hindsight.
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
    """The unit whose item is a whole episode, in padded arrays of [n, T, ...] with a `mask`.

    An episode is drawn only if it is held from its reset to its terminated or truncated step, so
    open and cut episodes never are. If an episode within `max_length` proves longer than a lane,
    draws raise `SchemaError` rather than leave it out.

    Args:
        max_length: The length to pad to. Longer episodes are left out. By default a batch is padded
            to its longest episode.
        closing_rows: As in `Sequences`. It adds one row to those of `max_length`.
    """

    _kind: ClassVar[str] = "episodes"
    max_length: int | None = None
    _: KW_ONLY
    closing_rows: Literal["rlds", "dreamer"] | None = None


@dataclass(frozen=True)
class Windows:
    """The unit whose item is one step, with some keys taken from the steps around it.

    It suits a policy that sees two observations and predicts sixteen actions: `Windows({"obs": [-1,
    0], "action": range(16)})`. `batch.mask` has the keys of `offsets`, and is false for padding.
    There is no `next_obs` unless `offsets` or the sampler's `fields` names it, so a step without a
    successor is an item like any other.

    An item waits for its later steps while its episode is open, and is no longer drawn once a step
    back to its earliest offset is gone. A table counts as one episode that never ends. A compressed
    frame is decoded once for an item, however many stacks and offsets show it.

    Args:
        offsets: Maps a key or a group of keys to numbers of steps, where 0 is the item's own. Those
            keys come as [n, len(offsets), ...], and the others, with `id`, are the step's own. You
            cannot name both a group and one of its keys.
        pad: What lies outside the episode. By default its first or last step is repeated, as with
            LeRobot's `delta_timestamps`. `"zero"` gives zeros, or empty values in a field of
            varying length. None leaves such items out.
    """

    _kind: ClassVar[str] = "windows"
    offsets: Mapping[str, Iterable[int] | Mapping[str, Any]]
    _: KW_ONLY
    pad: Literal["repeat", "zero"] | None = "repeat"


@dataclass(frozen=True)
class Uniform:
    """The order in which every item is equally likely, however unevenly the lanes are filled.

    Args:
        replace: Whether an item may come twice in a batch. By default it may, so one item is enough
            for a batch of any size.
    """

    _kind: ClassVar[str] = "uniform"
    replace: bool = True


@dataclass(frozen=True)
class Prioritized:
    """The order of prioritized experience replay.

    A batch also has each item's `probability` and its importance `weight`. A new step has the
    largest priority so far, which is 1 at first. Set priorities with `Sampler.update_priorities`.

    Args:
        alpha: An item is drawn in proportion to its priority to this power.
        beta: `weight` is `probability ** -beta`, normalised. `Sampler.beta` changes it later.
        replace: Whether an item may come twice in a batch. By default it may.
        normalize: By default the weights are divided by the largest in the batch. With `"buffer"`
            they are divided by the largest among all items that could be drawn.
    """

    _kind: ClassVar[str] = "prioritized"
    alpha: float = 0.6
    beta: float = 0.4
    _: KW_ONLY
    replace: bool = True
    normalize: Literal["batch", "buffer"] = "batch"


@dataclass(frozen=True)
class Fifo:
    """The order that gives each item once, oldest first within a lane.

    Each sampler has its own position, and `Sampler.missed` counts the steps that were overwritten
    before it came to them. In a queue the position is the buffer's, so each item goes to one of all
    Fifo samplers and none is missed.

    Args:
        partial: Whether a batch may have fewer than `n` items. By default a draw needs all `n`,
            except in a queue whose live writers are all waiting for room.
    """

    _kind: ClassVar[str] = "fifo"
    partial: bool = False


@dataclass(frozen=True)
class Epochs:
    """The order that makes passes over the items, and gives each once in a pass.

    A pass has the items that could be drawn when it began. A loop over `Sampler.batches` ends with
    the pass, and `Sampler.epoch` counts the passes done. The sampler warns once if steps were
    overwritten since the last `Buffer.clear`.

    Args:
        shuffle: Whether each pass is shuffled anew. By default it is.
        share: `(rank, world)` deals each pass out among `world` samplers that have the same seed.
            All get as many batches, of the same sizes, for which fewer than `world` items repeat.
            One rank's `Sampler.state_dict` resumes any number of ranks. It is refused without a
            seed, unless `shuffle` is False, and with `max_uses` or `max_total`. By default the
            sampler gets the whole pass.
        drop_last: Whether to leave out the last batch unless it is whole on every rank. By default
            the last batch may be short.
    """

    _kind: ClassVar[str] = "epochs"
    shuffle: bool = True
    _: KW_ONLY
    share: tuple[int, int] | None = None
    drop_last: bool = False


@dataclass(frozen=True)
class RateLimit:
    """Keeps collectors and learners in step, over all processes. Give it to `Buffer.sampler`.

    Writers wait when they are ahead, for up to their `timeout`. A sampler that is ahead has too
    little data, so give its draws a `timeout`. If a sampler has too little to draw for another
    reason, the writers go on. A writer whose own thread is the one that samples raises `Timeout` at
    once instead of waiting, so a loop that alternates both needs no limit.

    The limit holds from a limited sampler's first batch until the last such sampler is gone, so the
    buffer can fill first. All of them must give the same limit, and samplers without one are not
    counted. While one side has nobody alive, the other goes on unlimited. That is also so before
    the first collector has its writer, when a resumed learner could make all its updates on the
    restored steps. So start the collectors, and wait for one more step with `Buffer.wait_for`
    before the first draw.

    Args:
        samples_per_insert: The number of items to draw for each step that is written.
        tolerance: The number of items by which the draws may be ahead or behind. One batch or one
            write may overshoot, so a tolerance below the batch size stops nobody.
        writers_wait: By default both sides are held back. With False, as for a robot, no writer
            ever waits, and the samplers may later draw all that they are owed.
    """

    _kind: ClassVar[str] = "rate_limit"
    samples_per_insert: float
    tolerance: float
    _: KW_ONLY
    writers_wait: bool = True


@dataclass(frozen=True)
class Hindsight:
    """Relabels the goals in a batch, for hindsight experience replay. Give it to a sampler.

    In a relabelled item, the desired goal in `obs` and `next_obs` becomes the goal that a step of
    the same episode achieved in its `next_obs`. An n-step return is summed anew, and a sequence
    gets one goal for each episode in it. The buffer never changes. Goals that vary in length reach
    the functions as a `Ragged`, or as an array of text.

    Args:
        reward: A function `reward(achieved, desired)`. It is called once a batch with rows of
            goals, and returns a reward for each row. For a Gymnasium goal env, give `lambda a, d:
            env.unwrapped.compute_reward(a, d, {})`.
        terminated: A like function that says whether reaching the goal ends the episode. The flag
            and `discount` then follow the new goal, and an n-step return stops at the step that
            reaches it. A sequence keeps all its steps, each with its own flag. By default the flag
            and `discount` stay as written, and `truncated` always does.
        goals: Which step gives the goal. By default it is any from the item's own step on, or from
            a sequence's last. `"final"` takes the episode's last step, which in an open episode is
            the newest. `"episode"` takes any step of the episode that is held.
        k: Each item is relabelled with a chance of k in k + 1. `math.inf` relabels all.
        achieved: The key within `obs` of the goal that was achieved.
        desired: The key within `obs` of the goal that was desired.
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
