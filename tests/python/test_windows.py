"""Windows, and the other keys that come from neighbouring steps. test_model.py has every order."""

import itertools

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, every, filled, flat, go_on, scalar_schema, table
from stamping import EPISODE, collect, forked, stamped

CHUNKS = sr.Windows({"obs": [-1, 0], "action": range(3)})


def test_the_keys_and_each_kind_of_padding():
    buffer, _ = filled("1 2 3 4 5T")
    batch = every(buffer, CHUNKS)
    assert list(batch.keys()) == [
        "obs",
        "action",
        "reward",
        "terminated",
        "truncated",
        "id",
        "mask",
    ]
    assert batch.obs.tolist() == [[1, 1], [1, 2], [2, 3], [3, 4]]
    assert (batch.action - 100).tolist() == [[2, 3, 4], [3, 4, 5], [4, 5, 5], [5, 5, 5]]
    assert batch.mask.obs.tolist() == [[0, 1], [1, 1], [1, 1], [1, 1]]
    assert batch.mask.action.tolist() == [[1, 1, 1], [1, 1, 1], [1, 1, 0], [1, 0, 0]]
    assert (batch.id.tolist(), batch.reward.tolist()) == (buffer.read().id.tolist(), [2, 3, 4, 5])
    zeroed = every(buffer, sr.Windows(CHUNKS.offsets, pad="zero"))
    assert (zeroed.action == batch.action * batch.mask.action).all()
    assert_same(every(buffer, sr.Windows(CHUNKS.offsets, pad=None)), batch[1:2])


def test_an_item_waits_for_later_steps_until_its_episode_ends_or_is_cut():
    buffer, writer = filled("1 2 3")
    sampler = buffer.sampler(CHUNKS, sr.Fifo(partial=True))
    with pytest.raises(sr.NotEnoughData, match="2 later ones"):
        sampler.sample(9)
    go_on(writer, "4")
    assert sampler.sample(9).reward.tolist() == [2]
    writer.close()
    assert sampler.sample(9).mask.action.sum(1).tolist() == [2, 1]


def test_overwritten_steps_are_never_taken_for_the_start_of_an_episode():
    buffer, _ = filled(" ".join(map(str, range(30))) + "T", capacity=8)
    held, batch = buffer.read(), every(buffer, sr.Windows({"obs": [-2, 0]}))
    assert batch.id.tolist() == held.id[2:].tolist() and batch.mask.obs.all()
    assert batch.obs[0].tolist() == held.obs[[0, 2]].tolist()


def test_a_step_without_a_successor_is_an_item():
    buffer = sr.create(None, scalar_schema(), 10)
    flags = {"terminated": [False] * 3, "truncated": [False, False, True]}
    steps = {"obs": [1, 2, 3], "next_obs": [2, 3, 0], "action": [4, 5, 6], "reward": [0] * 3}
    buffer.writer().extend(steps | flags | {"has_next": [True, True, False]})
    batch = every(buffer, sr.Windows({"next_obs": [0], "has_next": [0, 1], "lane": [-1]}))
    assert batch.next_obs.tolist() == [[2], [3], [0]]
    assert batch.has_next.tolist() == [[1, 1], [1, 0], [0, 0]]
    closed = every(buffer, sr.Episodes(closing_rows="rlds"))
    assert closed.mask.tolist() == [[1, 1, 1, 0]] and not closed.is_last.any()
    returns = every(buffer, sr.Sequences(3, n_step=3, gamma=0.5))
    assert returns.next_obs[0, :2].tolist() == [3, 3]
    assert returns.discount[0, :2].tolist() == [0.25, 0.5]


def test_a_table_is_one_episode_that_never_ends():
    batch = every(table(4), sr.Windows({"x": [-1, 1]}))
    assert batch.x.tolist() == [[0, 1], [0, 2], [1, 3]]
    assert batch.mask.x[:, 0].tolist() == [False, True, True]


def rich(compression):
    """Two lanes of short episodes with every kind of field, all of which follow from the reward."""
    frame = {"dtype": "uint8", "compression": compression}
    obs = {
        "stack": sr.Field((6, 6), stack=3, **frame),
        "joined": sr.Field((6, 6, 1), stack=2, join_axis=-1, **frame),
        "task": sr.Field((), "str"),
    }
    extras = {"latent": sr.Field(2, "float32", mutable=True), "map": sr.Field((4, 4), **frame)}
    schema = sr.Schema(obs, sr.Field((None,), "int32", max_length=9), extras=extras)
    buffer, counts = sr.create(None, schema, 40, lanes=2), itertools.count(1)

    def observe(t):
        return {"stack": np.full((6, 6), t), "joined": np.full((6, 6, 1), t), "task": "é" * (t % 5)}

    for length, lane in itertools.product([9, 8, 1, 2, 6], range(2)):
        with buffer.writer(lane) as writer:
            writer.reset(observe(next(counts)))
            for left, t in zip(range(length, 0, -1), counts, strict=False):
                more = {"map": np.full((4, 4), t)}
                writer.step(np.arange(t % 4) + t, observe(t), t, left == 1, False, extras=more)
    steps = buffer.read()
    buffer.update(steps.id, {"latent": np.outer(steps.reward, [1, -1])})
    return buffer


def as_lists(column):
    if isinstance(column, sr.Ragged):
        return [as_lists(item) for item in column]
    return column if isinstance(column, str) else column.tolist()


@pytest.mark.parametrize("compression", [None, "lossless", "jpeg"])
@pytest.mark.parametrize("pad", ["repeat", "zero"])
def test_every_kind_of_field_is_what_get_gives_for_those_steps(compression, pad):
    buffer = rich(compression)
    offsets = {"obs": [-2, 0, 1], "next_obs": [0], "action": [1, -1], "latent": [3], "map": [0, 1]}
    steps, unit = buffer.read(), sr.Windows(offsets, pad=pad)
    batch = every(buffer, unit)
    with buffer.sampler(unit, sr.Fifo()).lease(len(batch)) as lease:
        leased = [{key: as_lists(it) for key, it in flat(item).items()} for item in lease]
    assert len(batch) > 20
    for row, own in enumerate(steps[np.isin(steps.id, batch.id)]):
        episode = steps[(steps.lane == own.lane) & (steps.episode == own.episode)]
        for key, shifts in offsets.items():
            at = own.step - episode.step[0] + np.array(shifts)
            inside, ids = (at >= 0) & (at < len(episode)), episode.id[at.clip(0, len(episode) - 1)]
            wanted = buffer.get(np.where(inside | (pad == "repeat"), ids, -1))
            assert batch.mask[key][row].tolist() == inside.tolist()
            for path, column in flat({key: wanted[key]}).items():
                assert as_lists(batch[path][row]) == as_lists(column) == leased[row][path], path


@pytest.mark.parametrize("compression", [None, "lossless"])
def test_every_kind_of_field_has_a_previous_value(compression):
    buffer = rich(compression)
    batch = every(buffer, sr.Sequences(2, previous=["obs", "action", "latent", "map"]))
    before = buffer.get(np.where(batch.is_first, -1, batch.id - 2))
    assert batch.is_first.any()
    for path, column in flat(batch.previous).items():
        assert as_lists(column) == as_lists(before[path]), path


def test_a_lease_points_at_neighbouring_steps():
    buffer, _ = filled("1 2 3 4 5T")
    with buffer.sampler(CHUNKS, sr.Fifo()).lease(2) as lease:
        assert lease.id.shape == (2,) and lease[1].action.tolist() == [103, 104, 105]
        assert np.shares_memory(lease[0].action, lease[1].action)


def test_fields_nested_offsets_and_out():
    buffer = rich(None)
    unit = sr.Windows({"obs": {"stack": np.array([-1, 0])}, "reward": (0, 1), "map": [1]})
    sampler, twin = (
        buffer.sampler(unit, fields=["obs/stack", "next_obs/joined", "reward"], seed=1)
        for _ in "ab"
    )
    out = sampler.sample(5).map_arrays(np.zeros_like)
    masks = {"mask/obs/stack", "mask/reward", "mask/map"}
    assert flat(out).keys() == {"obs/stack", "next_obs/joined", "reward", "id", *masks}
    assert (out.obs["stack"].shape, out.next_obs.joined.shape) == ((5, 2, 3, 6, 6), (5, 6, 6, 2))
    twin.sample(5)
    assert sampler.sample(5, out=out) is out
    assert_same(out, twin.sample(5))
    with pytest.raises(sr.SchemaError, match=r"\[5, 2\]"):
        sampler.sample(5, out={"reward": np.zeros(5, np.float32)})


def test_a_mix_takes_windows_and_routes_their_priorities():
    (one, _), (other, _) = filled("1 2 3T"), filled("11 12 13T")
    mixed = sr.mix([it.sampler(CHUNKS, sr.Prioritized(replace=False)) for it in (one, other)])
    batch = next(mixed.batches(4, prefetch=1))
    assert sorted(batch.obs.tolist()) == [[1, 1], [1, 2], [11, 11], [11, 12]]
    assert (batch.mask.obs[:, 0] == (batch.obs[:, 1] % 10 == 2)).all()
    assert mixed.update_priorities(batch.id, batch.reward, batch.source) == 4
    assert other.read().priority == pytest.approx([12, 13])
    with pytest.raises(sr.SchemaError, match="action"):
        sr.mix([one.sampler(CHUNKS), other.sampler(sr.Windows({"obs": [-1, 0], "action": [0]}))])


def test_a_state_goes_on_in_mid_pass_of_a_prefetching_loop():
    buffer, _ = filled("1 2 3 4 5T", "6 7 8 9X")
    sampler, resumed = (buffer.sampler(CHUNKS, sr.Epochs(), seed=it) for it in range(2))
    batches = sampler.batches(2, prefetch=2)
    next(batches)
    resumed.load_state_dict(sampler.state_dict())
    assert_same(sr.Batch.cat(batches), sr.Batch.cat(resumed.batches(2)))


def test_hindsight_gives_a_window_one_goal():
    number = sr.Field((), "int64")
    buffer = sr.create(
        None, sr.Schema({"achieved_goal": number, "desired_goal": number}, number), 9
    )
    with buffer.writer() as writer:
        writer.reset({"achieved_goal": 0, "desired_goal": 9})
        for place in 1, 2, 3:
            writer.step(1, {"achieved_goal": place, "desired_goal": 9}, 0.0, False, place == 3)
    hindsight = sr.Hindsight(np.equal, np.equal, goals="final", k=np.inf)
    unit = sr.Windows({"obs": [-1, 0], "reward": [0, 1], "terminated": [1]}, pad="zero")
    batch = every(buffer, unit, hindsight=hindsight)
    assert batch.obs.desired_goal.tolist() == [[0, 3], [3, 3], [3, 3]]
    assert batch.reward.tolist() == [[0, 0], [0, 1], [1, 0]]
    assert batch.terminated.tolist() == [[0], [1], [0]]
    for unit in sr.Sequences(2, previous=["reward"]), sr.Sequences(2, gamma=0.5):
        with pytest.raises(sr.SchemaError, match="hindsight"):
            buffer.sampler(unit, hindsight=hindsight)


@forked
def test_nothing_is_torn_while_a_writer_laps_a_small_ring(processes):
    buffer, offsets = stamped(capacity=64), np.array([-4, 0, 3])
    processes.start_and_wait(collect, buffer)
    windows = buffer.sampler(sr.Windows({"obs": offsets}))
    sequences = buffer.sampler(sr.Sequences(2, previous=["action"], n_step=3, gamma=1))
    for _ in range(300):
        batch = windows.sample(16, timeout=30)
        start = batch.action[:, None] // EPISODE * EPISODE
        stamps = (batch.action[:, None] + offsets).clip(start, start + EPISODE - 1)
        assert (batch.obs == stamps[..., None]).all()
        batch = sequences.sample(16, timeout=30)
        assert (batch.previous.action == np.where(batch.is_first, 0, batch.action - 1)).all()
        end = np.minimum(batch.action + 3, (batch.action // EPISODE + 1) * EPISODE)
        assert (batch.next_obs[..., 0] == end).all()


@pytest.mark.parametrize(
    ("unit", "cause"),
    [
        (sr.Windows([-1, 0]), "offsets must be a dict"),
        (sr.Windows({"obs": 3}), "list of integers"),
        (sr.Windows({"obs": [-0.1, 0.0]}), "frame rate"),
        (sr.Windows({"obs": [2**70]}), "list of integers"),
        (sr.Windows({"obs": []}), "from 1 to 65536"),
        (sr.Windows({"obs": range(10**15)}), "from 1 to 65536"),
        (sr.Windows({"actions": [0]}), "actions"),
        (sr.Windows({"id": [0]}), '"id"'),
        (sr.Windows({"obs": [0], "obs/task": [1]}), "twice"),
        (sr.Windows({"obs": [0]}, pad="edge"), "repeat"),
        (sr.Windows({"obs": [-(2**63), 2**63 - 1]}, pad=None), "shorten the unit"),
        (sr.Sequences(2, previous=["actions"]), "actions"),
        (sr.Sequences(2, n_step=2), "needs a gamma"),
        (sr.Sequences(2, gamma=2), "between 0 and 1"),
        (sr.Sequences(2, gamma=1, closing_rows="dreamer"), "Dreamer"),
        (sr.Sequences(2, gamma=1, first_only=["reward"]), "first_only"),
        (sr.Episodes(closing_rows=True), "closing_rows"),
    ],
)
def test_a_bad_unit_is_refused_when_the_sampler_is_made(unit, cause):
    with pytest.raises(sr.SchemaError, match=cause):
        rich(None).sampler(unit)


def test_a_key_that_the_schema_has_is_not_replaced():
    buffer = sr.create(None, scalar_schema({"previous": sr.Field((), "int8")}), 10)
    with pytest.raises(sr.SchemaError, match="rename"):
        buffer.sampler(sr.Sequences(1, previous=["action"]))


def test_a_batch_past_the_limit_is_refused_before_it_is_planned():
    buffer, _ = filled("0 1T")
    with pytest.raises(sr.NoSpace, match="limit"):
        buffer.sampler(sr.Windows({"obs": range(60_000)})).sample(10_000)
