"""The buffer agrees with plain lists under random operations, for every unit in every order."""

import dataclasses
import os
import random

import numpy as np
import pytest

import model
import stepring as sr
from notation import flat

# Set STEPRING_TEST_SEEDS to search further.
SEEDS = range(int(os.environ.get("STEPRING_TEST_SEEDS", "4")))
ALPHA, BETA = 0.5, 0.75

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def nest(values):
    nested = {}
    for path, value in values.items():
        top, _, key = path.partition("/")
        nested[top] = nested.get(top, {}) | {key: value} if key else value
    return nested


class Twins:
    """A real buffer and the model, given the same random operations."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        lanes = rng.choice([1, 2, 3])
        capacity = rng.randint(14, 22) * lanes - rng.randrange(lanes)
        schema = sr.Schema(
            obs={
                "a": sr.Field((2,), "int32", stack=rng.choice([1, 1, 2, 4]), pad="repeat"),
                "b": sr.Field((), "float64", stack=rng.choice([1, 1, 3]), pad="zero"),
            },
            action=sr.Field((), "int16"),
            reward={
                "main": sr.Field((), "float32", mutable=True),
                "side": sr.Field((2,), "float64"),
            },
            extras={
                "hidden": sr.Field((3,), "uint16"),
                "latent": sr.Field((), "int64", mutable=True),
                "marked": sr.Field((), "bool"),
            },
        )
        self.buffer = sr.create(None, schema, capacity, lanes)
        self.model = model.Model(schema, capacity, lanes)
        self.writers = [self.buffer.writer(lane) for lane in range(lanes)]
        self.pace = [rng.choice([1, 3, 9]) for _ in range(lanes)]
        self.end_chance = rng.choice([0.08, 0.2, 0.4])
        self.stamp = 0

    def run(self, count):
        weights = {
            self.step: 60,
            self.add: 8,
            self.extend: 4,
            self.reset: 3,
            self.change_writer: 2,
            self.fail_a_step: 1,
            self.update: 4,
            self.update_priorities: 5,
            self.clear: 0.7,
        }
        for operation in self.random.choices(list(weights), list(weights.values()), k=count):
            operation(self.random.choices(range(len(self.writers)), self.pace)[0])
        self.learn_episode_numbers()

    def learn_episode_numbers(self):
        # They only have to grow within a lane, so the model takes the buffer's.
        held, read = self.model.all_held(), self.buffer.read()
        assert read.id.tolist() == [step.id for step in held]
        for step, number in zip(held, read.episode, strict=True):
            if step.episode.number is None:
                earlier = self.model.lanes[step.lane].steps[: step.place_in_lane]
                assert all(s.episode.number is None or s.episode.number < number for s in earlier)
                step.episode.number = number

    def frame(self):
        self.stamp += 1
        return {"obs/a": np.int32([self.stamp, -self.stamp]), "obs/b": np.float64(self.stamp / 2)}

    def model_step(self, lane, priority):
        ends = self.random.random() < self.end_chance
        terminated, truncated = self.random.choice([(1, 0), (0, 1), (1, 1)]) if ends else (0, 0)
        frame = self.frame()
        values = {
            "action": np.int16(self.stamp),
            "reward/main": np.float32(self.stamp % 16),
            "reward/side": np.float64([1, -self.stamp]),
            "terminated": np.bool_(terminated),
            "truncated": np.bool_(truncated),
            "hidden": np.uint16([self.stamp, 1, 2]),
            "latent": np.int64(self.stamp if self.stamp % 2 else 0),
            "marked": np.bool_(self.stamp % 5 < 3),
        }
        return self.model.step(lane, frame, values, priority)

    def maybe_priority(self):
        return self.random.choice([None, None, self.random.uniform(0.5, 6)])

    def frame_or_stack(self, episode):
        time = len(episode.steps)
        whole = self.random.random() < 0.5
        return nest(self.model.observation(episode, time) if whole else episode.frames[time])["obs"]

    def reset(self, lane):
        self.model.reset(lane, self.frame())
        self.writers[lane].reset(self.frame_or_stack(self.model.lanes[lane].open))

    def step(self, lane):
        if not self.model.lanes[lane].open:
            self.reset(lane)
        priority = self.maybe_priority()
        step = self.model_step(lane, priority)
        values = nest(step.values)
        extras = {key: values[key] for key in ("hidden", "latent") if values[key].any()}
        step.id = self.writers[lane].step(
            values["action"],
            self.frame_or_stack(step.episode),
            values["reward"],
            values["terminated"],
            values["truncated"],
            extras=extras | {"marked": values["marked"]},
            priority=priority,
        )

    def transition(self, lane, priority):
        episode = self.model.lanes[lane].open
        if not episode or self.random.random() < 0.1:
            self.model.reset(lane, self.frame())
        step = self.model_step(lane, priority)
        obs = self.model.observation(step.episode, step.time)
        return step, step.values | obs | self.model.observation(
            step.episode, step.time + 1, "next_"
        )

    def add(self, lane):
        priority = self.maybe_priority()
        step, row = self.transition(lane, priority)
        step.id = self.writers[lane].add(nest(row), priority=priority)

    def extend(self, lane):
        count = self.random.choice([1, 2, 5, 5, 30])
        priorities = [self.random.uniform(0.5, 6) for _ in range(count)]
        if self.random.random() < 0.5:
            priorities = None
        made = [self.transition(lane, priority) for priority in priorities or [None] * count]
        rows = nest(model.columns([row for _, row in made]))
        ids = self.writers[lane].extend(rows, priority=priorities)
        for (step, _), id in zip(made, ids, strict=True):
            step.id = id

    def change_writer(self, lane):
        self.writers[lane].close()
        self.model.cut(lane)
        # The lane must be free at once, but later writes may have to wait for a recorder.
        self.buffer.writer(lane, timeout=0).close()
        self.writers[lane] = self.buffer.writer(lane)

    def fail_a_step(self, lane):
        if self.model.lanes[lane].open:
            with pytest.raises(sr.SchemaError):
                self.writers[lane].step(0, {"a": [1, 2]}, {"main": 0, "side": [0, 0]}, False, False)
            self.model.cut(lane)

    def some_steps(self, lane):
        """A few recent steps, held or gone."""
        recent = self.model.lanes[lane].steps[-30:]
        steps = self.random.sample(recent, min(len(recent), 6))
        held = self.model.held(lane)
        return steps, np.int64([step.id for step in steps]), [step in held for step in steps]

    def update(self, lane):
        steps, ids, held = self.some_steps(lane)
        values = self.random.sample(range(100), len(steps))
        found = self.buffer.update(ids, {"latent": values, "reward": {"main": values}})
        assert found.tolist() == held
        for step, value, is_held in zip(steps, values, held, strict=True):
            if is_held:
                step.values |= {"latent": np.int64(value), "reward/main": np.float32(value)}

    def update_priorities(self, lane):
        steps, ids, held = self.some_steps(lane)
        values = [self.random.choice([-1, 1]) * self.random.uniform(0.5, 8) for _ in steps]
        assert self.buffer.update_priorities(ids, values) == sum(held)
        for step, value, is_held in zip(steps, values, held, strict=True):
            if is_held:
                self.model.set_priority(step, value)

    def clear(self, _lane):
        self.buffer.clear()
        self.model.clear()


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for path, wanted in expected.items():
        found = np.asarray(actual[path])
        assert (path, found.dtype, found.shape) == (path, wanted.dtype, wanted.shape)
        assert np.array_equal(found, wanted) or (
            found.dtype == np.float32 and np.allclose(found, wanted, rtol=1e-5, atol=0)
        ), f"{path}: found\n{found}\nexpected\n{wanted}"


@pytest.mark.parametrize("seed", range(3 * len(SEEDS)))
def test_read_get_and_the_counts(seed):
    twins = Twins(seed)
    buffer = twins.buffer
    for _ in range(30):
        twins.run(twins.random.choice([1, 3, 12]))
        held = twins.model.all_held()
        written = [step for lane in twins.model.lanes for step in lane.steps]
        assert len({step.id for step in written}) == len(written) == buffer.steps_written
        assert len(buffer) == len(held)

        stats = buffer.stats()
        assert (stats["steps"], stats["steps_written"]) == (len(held), len(written))
        assert stats["episodes"] == len({step.episode for step in written if step.episode.ended})
        for lane, counts in enumerate(stats["lanes"]):
            ids = [step.id for step in twins.model.held(lane)]
            assert (buffer.read(lane).id.tolist(), counts["steps"]) == (ids, len(ids))

        if held:
            rows = [twins.model.row(step) for step in held]
            assert_close(flat(buffer.read()), model.columns(rows))
            assert_close(flat(buffer.get([s.id for s in held[::-1]])), model.columns(rows[::-1]))
        for step in [step for step in written if step not in held][-3:]:
            with pytest.raises(KeyError):
                buffer.get([step.id])


class Watched:
    """A sampler that lives through the operations, so it has to follow the buffer's changes."""

    def __init__(self, twins, unit, order, options):
        real_unit = getattr(sr, type(unit).__name__)(**dataclasses.asdict(unit))
        self.sampler = twins.buffer.sampler(real_unit, ORDERS[order], seed=1, **options)
        self.random, self.unit, self.order = twins.random, unit, order
        self.given = set()

    def check(self, items):
        if self.order == "fifo":
            items = [item for item in items if item.anchor not in self.given]
            self.given |= {item.anchor for item in items}
        if not items or self.order.endswith("once"):
            with pytest.raises(sr.NotEnoughData):
                self.sampler.sample(len(items) + 1)
        if not items:
            return
        once = self.order.endswith("once")
        count = len(items) if once else len(items) * (60 if self.order == "prioritized" else 20)
        leased = self.random.random() < 0.3
        if leased and self.order in ("uniform", "prioritized"):
            self.check_lease(items, 5)
            return
        anchors = self.check_lease(items, count) if leased else self.check_batch(items, count)

        wanted = [item.anchor for item in items]
        if self.order == "fifo":
            assert sorted(anchors, key=lambda step: step.lane) == sorted(
                wanted, key=lambda step: step.lane
            )
        assert {step.id for step in anchors} == {step.id for step in wanted}
        if self.order not in ("uniform", "prioritized"):
            assert len(anchors) == len(wanted)

    def places(self, items, ids):
        if not isinstance(self.unit, model.Transitions | model.Windows):
            ids = [row[getattr(self.unit, "burn_in", 0)] for row in ids]
        place_of = {item.anchor.id: place for place, item in enumerate(items)}
        assert set(ids) <= place_of.keys(), "an item was drawn that is not eligible"
        return [place_of[id] for id in ids]

    def weights(self, items, places):
        if not self.order.startswith("prioritized"):
            return {}
        mass = np.array([item.anchor.priority for item in items]) ** ALPHA
        probability = mass / mass.sum()
        weight = probability**-BETA
        largest = weight.max() if self.order == "prioritized once" else weight[places].max()
        return {
            "probability": np.float32(probability[places]),
            "weight": np.float32(weight[places] / largest),
        }

    def padded(self, values, length):
        if not isinstance(self.unit, model.Episodes) or self.unit.max_length:
            return values
        rows = [{path: v[t] for path, v in values.items()} for t in range(len(values["id"]))]
        return model.columns((rows + [model.blank(rows[0])] * length)[:length])

    def check_batch(self, items, count):
        batch = self.sampler.sample(count)
        places = self.places(items, batch.id.tolist())
        longest = max(items[place].values["id"].size for place in places)
        expected = model.columns([self.padded(item.values, longest) for item in items])
        expected = {path: column[places] for path, column in expected.items()}
        assert_close(flat(batch), expected | self.weights(items, places))
        return [items[place].anchor for place in places]

    def check_lease(self, items, count):
        with self.sampler.lease(count) as lease:
            places = self.places(items, lease.id.tolist())
            weights = self.weights(items, places)
            for index, place in enumerate(places):
                found, values = flat(lease[index]), items[place].values
                expected = self.padded(values, max(found["id"].size, values["id"].size))
                assert_close(found, expected | {key: v[index] for key, v in weights.items()})
        return [items[place].anchor for place in places]


ORDERS = {
    "uniform": sr.Uniform(),
    "uniform once": sr.Uniform(replace=False),
    "prioritized": sr.Prioritized(ALPHA, BETA),
    "prioritized once": sr.Prioritized(ALPHA, BETA, replace=False, normalize="buffer"),
    "fifo": sr.Fifo(partial=True),
    "epochs": sr.Epochs(),
}

UNITS = {
    "step": model.Transitions(),
    "discounted": model.Transitions(gamma=0.5, min_step=2),
    "n-step": model.Transitions(3, 0.5),
    "n-step from last": model.Transitions(4, 0.5, min_step=1, from_last=("hidden", "latent")),
    "sequence": model.Sequences(3),
    "sequence of one": model.Sequences(1, burn_in=2),
    "strided": model.Sequences(2, stride=3),
    "padded": model.Sequences(4, pad=True),
    "recurrent": model.Sequences(3, burn_in=2, stride=2, pad=True, first_only=("hidden", "latent")),
    "crossing": model.Sequences(4, cross_episodes=True),
    "crossing strided": model.Sequences(3, burn_in=1, stride=3, pad=True, cross_episodes=True),
    "rlds": model.Sequences(3, closing_rows="rlds"),
    "rlds padded": model.Sequences(4, burn_in=1, stride=2, pad=True, closing_rows="rlds"),
    "dreamer": model.Sequences(3, burn_in=1, pad=True, closing_rows="dreamer"),
    "dreamer crossing": model.Sequences(5, stride=2, cross_episodes=True, closing_rows="dreamer"),
    "episodes": model.Episodes(),
    "short episodes": model.Episodes(4),
    "closed episodes": model.Episodes(closing_rows="rlds"),
    "dreamer episodes": model.Episodes(4, closing_rows="dreamer"),
    "previous": model.Sequences(2, previous=("action", "reward", "obs/a")),
    "n-step sequence": model.Sequences(2, n_step=3, gamma=0.5),
    "n-step crossing": model.Sequences(3, stride=2, cross_episodes=True, n_step=2, gamma=0.5),
    "r2d2": model.Sequences(
        4, 1, 2, True, False, "rlds", ("hidden",), ("action", "reward"), n_step=2, gamma=0.5
    ),
    "chunks": model.Windows({"obs": [-1, 0], "action": [0, 1, 2, 3]}),
    "zeroed windows": model.Windows(
        {"obs/b": [2, -3], "next_obs/a": [0, 0, 1], "latent": [-1], "reward": [1]}, pad="zero"
    ),
    "whole windows": model.Windows({"obs/a": [-2], "terminated": [1, 2]}, pad=None),
    "far windows": model.Windows({"obs": [10**12], "hidden": [-(10**12)]}),
}


def random_limits(rng, lanes, unit):
    kept = [*getattr(unit, "first_only", ()), *getattr(unit, "from_last", ())]
    options = {
        "newest": rng.randint(9, 13),
        "skip_newest": rng.randint(1, 3),
        "lanes": rng.sample(range(lanes), rng.randint(1, lanes)),
        "fields": kept + rng.sample(["obs", "action", "reward", "truncated", *model.READ_KEYS], 4),
    }
    return {key: options[key] for key in rng.sample(sorted(options), rng.randint(1, 3))}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", UNITS)
def test_every_order_draws_exactly_the_eligible_items(name, seed):
    unit, twins = UNITS[name], Twins(f"{name} {seed}")
    options = random_limits(twins.random, len(twins.writers), unit) if seed % 2 else {}
    watched = [Watched(twins, unit, order, options) for order in ORDERS]
    for round in range(16):
        twins.run(twins.random.choice([1, 2, 6, 25]) if round else 0)
        items = twins.model.items(unit, **options)
        newcomer = Watched(twins, unit, twins.random.choice(list(ORDERS)), options)
        for sampler in [*twins.random.sample(watched, 4), newcomer]:
            sampler.check(items)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_table_holds_each_lanes_newest_rows(seed):
    rng = random.Random(seed)
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((), "int64")}), 20, lanes=3)
    writers = [buffer.writer(lane) for lane in range(3)]
    lanes, stamp = [[], [], []], 0
    for _ in range(100):
        lane, count = rng.randrange(3), rng.choice([0, 1, 1, 2, 3, 80])
        values = np.arange(stamp, stamp := stamp + count)
        if count == 1:
            writers[lane].add({"x": values[0]})
        else:
            writers[lane].extend({"x": values})
        lanes[lane] = [*lanes[lane], *values][-7:]
        if rng.random() < 0.05:
            buffer.clear()
            lanes = [[], [], []]
        held = [value for rows in lanes for value in rows]
        assert buffer.read().x.tolist() == held
        assert (len(buffer), buffer.steps_written) == (len(held), stamp)
        for order in ("uniform once", "prioritized once") if held else ():
            assert sorted(buffer.sampler(order=ORDERS[order]).sample(len(held)).x) == sorted(held)
