"""Episodes, disabled steps and selections agree with plain lists, for every unit in every order."""

import itertools

import numpy as np
import pytest

import model
import stepring as sr
from notation import assert_same, flat
from test_model import ORDERS, SEEDS, UNITS, Twins, Watched, assert_close, nest, random_limits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Curated(Twins):
    """Twins whose steps are also disabled and enabled, and come as whole episodes."""

    def __init__(self, seed):
        super().__init__(seed)
        self.disabled = set()

    def run(self, count):
        for _ in range(self.random.choice([1, 2])):
            super().run(count)
            operation = self.random.choice([self.disable] * 3 + [self.enable, self.add_episode])
            operation(self.random.randrange(len(self.writers)))
        self.learn_episode_numbers()

    def disable(self, lane):
        count = self.random.choice([1, 1, 3])
        steps, ids, held = (it[:count] for it in self.some_steps(lane))
        assert self.buffer.disable(ids) == sum(held)
        self.disabled.update(itertools.compress(steps, held))

    def enable(self, _lane):
        steps = [step for step in self.model.all_held() if self.random.random() < 0.7]
        assert self.buffer.enable([step.id for step in steps]) == len(steps)
        self.disabled.difference_update(steps)

    def add_episode(self, lane):
        self.model.reset(lane, self.frame())
        steps = []
        while self.model.lanes[lane].open:
            steps.append(self.model_step(lane, None))
        episode, whole = steps[0].episode, self.random.random() < 0.5
        obs = [
            self.model.observation(episode, time) if whole else frame
            for time, frame in enumerate(episode.frames)
        ]
        columns = model.columns([step.values for step in steps]) | model.columns(obs)
        for step, id in zip(steps, self.writers[lane].add_episode(nest(columns)), strict=True):
            step.id = id

    def held_episodes(self):
        groups = itertools.groupby(self.model.all_held(), lambda step: step.episode)
        return [list(steps) for _, steps in groups]


def contents(twins, unit, item):
    """The steps that an item shows or sums."""
    anchor, own = item.anchor, item.anchor.episode.steps
    if isinstance(unit, model.Windows):
        times = [anchor.time + it for offsets in [[0], *unit.offsets.values()] for it in offsets]
        if unit.pad == "repeat":
            times = np.clip(times, 0, len(own) - 1)
        return {own[time] for time in times if 0 <= time < len(own)}
    ids = np.ravel(item.values["id"])
    shown = [step for step in twins.model.lanes[anchor.lane].steps[-60:] if step.id in ids]
    before, after = int(bool(getattr(unit, "previous", ()))), getattr(unit, "n_step", 1)
    return {
        step
        for it in shown
        for step in it.episode.steps[max(it.time - before, 0) : it.time + after]
    }


class WatchedWithHoles(Watched):
    def check(self, items):
        if self.order == "fifo":
            # A Fifo does not go back for what was enabled behind it.
            items = [
                item
                for item in items
                if all(it.lane != item.anchor.lane or it.id < item.anchor.id for it in self.given)
            ]
        super().check(items)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) * 3 // 4])
@pytest.mark.parametrize("name", UNITS)
def test_every_order_draws_exactly_the_items_that_are_left(name, seed):
    unit, twins = UNITS[name], Curated(f"holes {name} {seed}")
    limits = random_limits(twins.random, len(twins.writers), unit) if seed % 3 == 2 else {}
    where = {"where": "marked"} if seed % 3 == 1 else {}
    watched = [(WatchedWithHoles(twins, unit, order, limits | where), None) for order in ORDERS]
    for _ in range(8):
        twins.run(twins.random.choice([0, 1, 4, 15]))
        if held := twins.model.all_held():
            steps = twins.random.sample(held, min(len(held), twins.random.choice([1, 3, 8])))
            options = limits | where | {"episodes": [step.id for step in steps]}
            sampler = WatchedWithHoles(twins, unit, twins.random.choice(list(ORDERS)), options)
            watched[len(ORDERS) :] = [*watched[len(ORDERS) :][-1:], (sampler, steps)]
        items = [(item, contents(twins, unit, item)) for item in twins.model.items(unit, **limits)]
        items = [
            (item, steps)
            for item, steps in items
            if not steps & twins.disabled and (not where or item.anchor.values["marked"])
        ]
        for sampler, chosen in twins.random.sample(watched, 5):
            episodes = {step.episode for step in chosen or twins.model.all_held()}
            sampler.check([it for it, steps in items if {s.episode for s in steps} <= episodes])


@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_the_list_of_episodes_and_the_statistics(seed):
    twins = Curated(seed)
    buffer = twins.buffer
    for _ in range(20):
        twins.run(twins.random.choice([1, 3, 12]))
        held, episodes = twins.model.all_held(), twins.held_episodes()
        recent = [step for lane in twins.model.lanes for step in lane.steps[-30:]]
        enabled = [step for step in held if step not in twins.disabled]
        found = buffer.is_enabled([step.id for step in recent])
        assert found.tolist() == [step in enabled for step in recent]
        assert (len(buffer), len(buffer.episodes())) == (len(held), len(episodes))
        if not enabled:
            continue

        def summary(steps):
            first, rows = twins.model.row(steps[0]), model.columns([it.values for it in steps])
            return {
                **{key: first[key] for key in ("id", "lane", "episode")},
                **{key: rows[key][-1] for key in model.FLAGS},
                "length": np.int64(len(steps)),
                "total_reward/main": rows["reward/main"].sum(dtype="float64"),
                "total_reward/side": rows["reward/side"].sum(axis=0),
                "whole": np.bool_(steps[0].time == 0 and steps[0].episode.ended),
            }

        assert_close(flat(buffer.episodes()), model.columns([summary(it) for it in episodes]))
        steps = twins.random.choice(episodes)
        rows = model.columns([twins.model.row(step) for step in steps])
        assert_close(flat(buffer.episode(twins.random.choice(steps).id)), rows)

        chosen = twins.random.choice(enabled)
        for ids, steps in [
            (None, enabled),
            ([chosen.id], [step for step in enabled if step.episode is chosen.episode]),
        ]:
            rows = model.columns([it.values | it.episode.frames[it.time] for it in steps])
            described = buffer.describe(episodes=ids)
            assert described.keys() == rows.keys() - set(model.FLAGS)
            for (path, found), name in itertools.product(
                described.items(), ("mean", "std", "min", "max")
            ):
                expected = getattr(rows[path].astype("float64"), name)(axis=0)
                assert (found[name].shape, found[name].dtype) == (expected.shape, "float64")
                np.testing.assert_allclose(found[name], expected, atol=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_files_keep_which_steps_are_disabled(seed, tmp_path):
    twins = Curated(f"files {seed}")
    while not 1 < len(twins.disabled.intersection(twins.model.all_held())) < len(twins.buffer):
        twins.run(10)

    def state(buffer):
        steps = buffer.read()
        order = np.argsort(steps.action)
        enabled = buffer.is_enabled(steps.id)
        drawn = buffer.sampler(order=sr.Epochs()).sample(1000)
        assert sorted(drawn.id) == sorted(steps.id[enabled])
        return {"action": steps.action[order], "enabled": enabled[order]}

    expected = state(twins.buffer)
    twins.buffer.save(path := tmp_path / "steps.h5")
    restored = sr.load(path)
    assert_same(restored.read(), twins.buffer.read())
    assert_same(state(restored), expected)
    assert_same(state(sr.load(path, capacity=2000, lanes=5)), expected)

    appended = sr.create(None, twins.buffer.schema, 2000)
    sampler = appended.sampler()
    with pytest.raises(sr.NotEnoughData):
        sampler.sample(1)
    appended.load(path)
    assert_same(state(appended), expected)
    assert set(sampler.sample(3000).action) == set(expected["action"][expected["enabled"]])
