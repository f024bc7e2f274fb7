"""The buffer and its units as plain lists: slow, and simple enough to check by eye.

Values are dicts from a path such as "obs/a" to an array. Nothing here is ever overwritten: what
the ring would have lost is worked out from row numbers.
"""

from dataclasses import dataclass, field

import numpy as np

from notation import flat

READ_KEYS = ("lane", "episode", "step", "priority", "has_next")
FLAGS = ("terminated", "truncated")


def under(path, keys):
    return any(path == key or path.startswith(f"{key}/") for key in keys)


@dataclass(eq=False)
class Episode:
    frames: list
    steps: list = field(default_factory=list)
    first_row: int = 0
    number: int | None = None
    ended: bool = False
    cut: bool = False

    def is_final(self, step):
        return step is self.steps[-1] and (self.ended or self.cut)


@dataclass(eq=False)
class Step:
    id: int
    lane: int
    episode: Episode
    time: int
    place_in_lane: int
    values: dict
    priority: float


@dataclass
class Lane:
    steps: list = field(default_factory=list)
    rows: int = 0
    cleared: int = 0
    open: Episode | None = None


@dataclass
class Item:
    anchor: Step
    values: dict


class Model:
    def __init__(self, schema, capacity, lanes):
        self.obs_fields = flat({"obs": schema.obs})
        self.depth = max(field.stack for field in self.obs_fields.values())
        self.lane_capacity = -(-capacity // lanes)
        self.lanes = [Lane() for _ in range(lanes)]
        self.default_priority = 1.0

    def cut(self, lane):
        if self.lanes[lane].open:
            self.lanes[lane].open.cut = True
        self.lanes[lane].open = None

    def reset(self, lane, frame):
        self.cut(lane)
        self.lanes[lane].open = Episode([frame])

    def step(self, number, frame, values, priority=None):
        lane = self.lanes[number]
        episode = lane.open
        if not episode.steps:
            episode.first_row = lane.rows
            lane.rows += 1
        lane.rows += 1
        step = Step(
            -1, number, episode, len(episode.steps), len(lane.steps), values, self.default_priority
        )
        if priority is not None:
            self.set_priority(step, priority)
        episode.frames.append(frame)
        episode.steps.append(step)
        lane.steps.append(step)
        if values["terminated"] or values["truncated"]:
            episode.ended, lane.open = True, None
        return step

    def set_priority(self, step, value):
        step.priority = abs(value) + 1e-6
        self.default_priority = max(self.default_priority, step.priority)

    def clear(self):
        self.default_priority = 1.0
        for lane in self.lanes:
            lane.cleared = len(lane.steps)

    def held(self, number):
        lane = self.lanes[number]
        return [
            step
            for step in lane.steps[lane.cleared :]
            if step.episode.first_row + max(0, step.time - self.depth + 1)
            >= lane.rows - self.lane_capacity
        ]

    def all_held(self):
        return [step for lane in range(len(self.lanes)) for step in self.held(lane)]

    def observation(self, episode, time, prefix=""):
        values = {}
        for path, spec in self.obs_fields.items():
            first = episode.frames[0][path]
            padding = first if spec.pad == "repeat" else np.zeros_like(first)
            frames = [
                episode.frames[t][path] if t >= 0 else padding
                for t in range(time - spec.stack + 1, time + 1)
            ]
            values[prefix + path] = np.stack(frames) if spec.stack > 1 else frames[0]
        return values

    def row(self, step):
        """What `read` shows of a step."""
        return {
            **self.observation(step.episode, step.time),
            **self.observation(step.episode, step.time + 1, "next_"),
            **step.values,
            "id": np.int64(step.id),
            "lane": np.int64(step.lane),
            "episode": np.int64(step.episode.number),
            "step": np.int64(step.time),
            "priority": np.float32(step.priority),
            "has_next": np.True_,
        }

    def items(self, unit, fields=None, lanes=None, newest=None, skip_newest=0):
        """Every eligible item, oldest first within a lane."""
        items = []
        for lane in range(len(self.lanes)) if lanes is None else lanes:
            held = self.held(lane)
            visible = [
                step
                for age, step in zip(range(len(held), 0, -1), held, strict=True)
                if skip_newest < age <= (newest or age)
            ]
            for anchor in visible:
                if (values := unit.item(self, anchor, visible)) is not None:
                    items.append(Item(anchor, select(values, fields)))
        return items


def select(values, fields):
    if fields is None:
        return {path: value for path, value in values.items() if path not in READ_KEYS}
    keys = [*fields, "id", "discount", "mask", "is_first", "is_last", "previous", "next_row"]
    return {path: value for path, value in values.items() if under(path, keys)}


def blank(row):
    return {path: np.zeros_like(value) for path, value in row.items()} | {"id": np.int64(-1)}


def columns(rows):
    return {path: np.stack([row[path] for row in rows]) for path in rows[0]}


@dataclass
class Transitions:
    n_step: int = 1
    gamma: float | None = None
    min_step: int = 0
    from_last: tuple = ()

    def item(self, model, anchor, visible):
        episode = anchor.episode
        steps = [s for s in episode.steps[anchor.time :][: self.n_step] if s in visible]
        if anchor.time < self.min_step:
            return None
        if len(steps) < self.n_step and not episode.is_final(steps[-1]):
            return None
        values = model.row(anchor)
        for path, value in model.row(steps[-1]).items():
            if under(path, ["next_obs", *FLAGS, *self.from_last]):
                values[path] = value
            elif under(path, ["reward"]) and self.gamma is not None:
                total = sum(self.gamma**k * step.values[path] for k, step in enumerate(steps))
                values[path] = np.asarray(total, value.dtype)
        if self.gamma is not None:
            values["discount"] = np.float32(0 if values["terminated"] else self.gamma ** len(steps))
        return values


@dataclass
class Sequences:
    length: int
    burn_in: int = 0
    stride: int = 1
    pad: bool = False
    cross_episodes: bool = False
    closing_rows: str | None = None
    first_only: tuple = ()
    previous: tuple = ()
    n_step: int = 1
    gamma: float | None = None

    def item(self, model, anchor, visible):
        episode = anchor.episode
        if (anchor.place_in_lane if self.cross_episodes else anchor.time) % self.stride:
            return None
        before = episode.steps[max(0, anchor.time - self.burn_in) : anchor.time]
        behind = self.burn_in + bool(self.previous)
        if any(step not in visible for step in episode.steps[: anchor.time][::-1][:behind]):
            return None
        after = visible[visible.index(anchor) :][: self.length]
        if not self.cross_episodes:
            after = [step for step in after if step.episode is episode]
        body = []
        for step in after:
            if Transitions(self.n_step).item(model, step, visible) is None:
                break
            body.append(self.step_row(model, step, visible))
            if self.closing_rows and step.episode.is_final(step):
                body.append(self.closing_row(model, step, visible))
        may_pad = self.pad and not self.cross_episodes and episode.is_final(after[-1])
        if len(body) < self.length and not may_pad:
            return None
        real = [self.step_row(model, step, visible) for step in before] + body[: self.length]
        padding = [blank(real[0])]
        rows = padding * (self.burn_in - len(before)) + real + padding * (self.length - len(body))
        firsts = {path: value for path, value in real[0].items() if under(path, self.first_only)}
        values = columns(rows) | firsts
        if "next_row" in values:
            values["next_row"] += np.arange(len(rows)) * (values["id"] >= 0)
        return values

    def step_row(self, model, step, visible):
        row = Transitions(self.n_step, self.gamma).item(model, step, visible)
        row |= {"mask": np.True_, "is_first": np.bool_(step.time == 0)}
        if self.previous:
            earlier = self.previous_values(model, step.episode.steps[max(step.time - 1, 0)])
            row |= earlier if step.time else {key: np.zeros_like(it) for key, it in earlier.items()}
        if self.closing_rows and self.gamma is not None:
            row["next_row"] = np.int64(len(step.episode.steps[step.time :][: self.n_step]))
        if self.closing_rows:
            row = {path: value for path, value in row.items() if not under(path, ["next_obs"])}
            row["is_last"] = np.False_
        if self.closing_rows == "dreamer":
            earlier = step.episode.steps[step.time - 1].values if step.time else blank(step.values)
            row |= outcome(earlier)
        return row

    def previous_values(self, model, step):
        row = model.row(step) if self.previous else {}
        return {f"previous/{key}": it for key, it in row.items() if under(key, self.previous)}

    def closing_row(self, model, step, visible):
        row = blank(self.step_row(model, step, visible)) | self.previous_values(model, step)
        row |= model.observation(step.episode, step.time + 1)
        row |= {"mask": np.True_, "is_last": np.True_}
        return row | outcome(step.values) if self.closing_rows == "dreamer" else row


def outcome(values):
    return {path: value for path, value in values.items() if under(path, ["reward", *FLAGS])}


@dataclass
class Episodes:
    max_length: int | None = None
    closing_rows: str | None = None

    def item(self, model, anchor, visible):
        """Without `max_length` the item is not padded, as that depends on the rest of a batch."""
        steps = anchor.episode.steps
        if anchor.time or not anchor.episode.ended or steps[-1] not in visible:
            return None
        spare = (self.max_length or len(steps)) - len(steps)
        rows = [model.row(step) | {"mask": np.True_} for step in steps]
        if self.closing_rows:
            sequence = Sequences(1, closing_rows=self.closing_rows)
            rows = [sequence.step_row(model, step, visible) for step in steps]
            rows.append(sequence.closing_row(model, steps[-1], visible))
        return None if spare < 0 else columns(rows + [blank(rows[0])] * spare)


@dataclass
class Windows:
    offsets: dict
    pad: str | None = "repeat"

    def item(self, model, anchor, visible):
        steps = anchor.episode.steps
        times = [anchor.time + it for offsets in [[0], *self.offsets.values()] for it in offsets]
        if any(step not in visible for step in steps[max(min(times), 0) : max(times) + 1]):
            return None
        if max(times) >= len(steps) and not anchor.episode.is_final(steps[-1]):
            return None
        if self.pad is None and not 0 <= min(times) <= max(times) < len(steps):
            return None
        values = {key: it for key, it in model.row(anchor).items() if not under(key, ["next_obs"])}
        for key, offsets in self.offsets.items():
            times = anchor.time + np.array(offsets)
            mask = (times >= 0) & (times < len(steps))
            rows = [model.row(steps[time]) for time in times.clip(0, len(steps) - 1)]
            if self.pad == "zero":
                rows = [row if real else blank(row) for row, real in zip(rows, mask, strict=True)]
            values |= {path: it for path, it in columns(rows).items() if under(path, [key])}
            values[f"mask/{key}"] = mask
        return values
