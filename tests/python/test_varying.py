"""Text and fields of varying length, from a writer to a batch."""

import itertools
import mmap
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import stepring as sr
from stepring.gymnasium import Record, RecordVector

TOKENS = sr.Field((None,), "int32", max_length=40)
POINTS = sr.Field((None, 2), "float32", max_length=3)
TEXT = sr.Field((), "str", max_length=12)
BLOB = sr.Field((None,), "uint8", max_length=4)


def lists(column):
    """Any column, or one item of it, as plain Python."""
    if isinstance(column, sr.Ragged):
        return [lists(item) for item in column]
    return column if isinstance(column, str) else column.tolist()


def table(capacity=16, **fields):
    return sr.create(None, sr.Schema.table(fields), capacity)


def objects(*items):
    array = np.empty(len(items), object)
    for at, item in enumerate(items):
        array[at] = item
    return array


@pytest.mark.parametrize(
    ("field", "given", "stored"),
    [
        (TOKENS, np.arange(6, dtype=">i8")[::-2], [5, 3, 1]),
        (TOKENS, (1.0, 2.0), [1, 2]),
        (TOKENS, range(40), list(range(40))),
        (TOKENS, [7], [7]),
        (TOKENS, [], []),
        (POINTS, np.arange(4).reshape(2, 2).T, [[0, 2], [1, 3]]),
        (POINTS, [], []),
        (BLOB, b"a\0\0", [97, 0, 0]),
        (BLOB, bytearray(b"ab"), [97, 98]),
        (BLOB, b"", []),
        (TEXT, "é" * 6, "é" * 6),
        (TEXT, "nul\0", "nul\0"),
        (TEXT, "", ""),
        (TEXT, np.str_("ab"), "ab"),
        (TEXT, np.array("é"), "é"),
        (TEXT, "é".encode(), "é"),
    ],
)
def test_a_value_comes_back_however_it_is_written(field, given, stored):
    buffer = table(x=field)
    with buffer.writer() as writer:
        writer.add({"x": given})
        writer.extend({"x": [given, given]})
        writer.extend({"x": objects(given)})
        writer.extend([{"x": given}, {"x": given}])
        writer.extend(buffer.read())
        writer.extend({"x": []})
    assert lists(buffer.read().x) == [stored] * 12


@pytest.mark.parametrize(
    ("field", "given", "stored"),
    [
        (TOKENS, np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        (TOKENS, np.zeros((2, 0)), [[], []]),
        (TOKENS, sr.Ragged([[9], [1.0, 2.0], [], [3]])[1:], [[1, 2], [], [3]]),
        (TEXT, np.array(["a", "éé"]), ["a", "éé"]),
        (TEXT, np.array([b"a", b"bc"]), ["a", "bc"]),
        (TEXT, ("a", "bc"), ["a", "bc"]),
    ],
)
def test_many_rows_come_in_any_form(field, given, stored):
    buffer = table(x=field)
    buffer.writer().extend({"x": given})
    assert lists(buffer.read().x) == stored


@pytest.mark.parametrize(
    ("field", "good", "bad", "cause"),
    [
        (TOKENS, [1], range(41), "max_length is 40"),
        (TOKENS, [1], [1.5], "cannot hold"),
        (TOKENS, [1], 3, "shape"),
        (TOKENS, [1], [[1, 2]], "shape"),
        (TOKENS, [1], "ab", "not text"),
        (TOKENS, [1], b"abcd", "shape"),
        (TOKENS, [1], None, "None"),
        (POINTS, [[1, 2]], [1, 2], "shape"),
        (POINTS, [[1, 2]], np.zeros((2, 3)), "shape"),
        (BLOB, b"a", b"abcde", "max_length"),
        (TEXT, "a", "é" * 7, "14 bytes"),
        (TEXT, "a", b"\xff", "UTF-8"),
        (TEXT, "a", "\ud800", "UTF-8"),
        (TEXT, "a", 3, "text"),
        (TEXT, "a", ["a", "b"], "one string"),
    ],
)
def test_a_bad_value_is_refused_by_name_and_nothing_is_written(field, good, bad, cause):
    buffer = table(note=field)
    with buffer.writer() as writer:
        with pytest.raises(sr.SchemaError, match=f"note.*{cause}"):
            writer.add({"note": bad})
        with pytest.raises(sr.SchemaError, match=f"note.*{cause}"):
            writer.extend({"note": [good, bad]})
    assert len(buffer) == 0


def test_rows_that_do_not_add_up_are_refused():
    buffer, broken = table(n=sr.Field((), "int8"), x=TOKENS, s=TEXT), sr.Ragged([[1], [2]])
    broken.offsets = np.array([0, 3, 2])
    good = {"n": [1, 2], "x": [[1], []], "s": ["a", "b"]}
    deep = sr.Ragged([[1], [2]]).reshape(2, 1)
    for key, bad in [("x", [[1]]), ("x", broken), ("x", deep), ("x", [1, 2]), ("s", "ab")]:
        with pytest.raises(sr.SchemaError, match=f'"{key}"'):
            buffer.writer().extend(good | {key: bad})
    assert len(buffer) == 0


def tokens_of(number):
    return [number] * (number * 7 % 41)


def text_of(number):
    return "é" * (number % 3) + str(number) * (number % 2)


STEPS = sr.Schema({"n": sr.Field((), "int64"), "tokens": TOKENS}, TEXT, extras={"blob": TOKENS})


def obs_of(number):
    return {"n": number, "tokens": tokens_of(number)}


def play(writer, numbers, rng, steps):
    """Writes episodes in which every value follows from the number of its observation."""
    while steps > 0:
        at, length, is_added = next(numbers), rng.randint(1, 6), rng.random() < 0.5
        rows = []
        for step in range(length):
            before, at = at, next(numbers)
            row = {"obs": obs_of(before), "action": text_of(at), "next_obs": obs_of(at)}
            flags = {"terminated": step == length - 1, "truncated": False}
            rows.append(row | flags | {"reward": at, "blob": tokens_of(at + 1)})
        if is_added:
            writer.extend(rows)
        else:
            writer.reset(rows[0]["obs"])
            for row in rows:
                outcome = row["next_obs"], row["reward"], row["terminated"], False
                writer.step(row["action"], *outcome, extras={"blob": row["blob"]})
        steps -= length


def check(batch):
    """Compares a batch, or one item, with the lists that `play` wrote. Padding has number 0."""

    def expected(make, numbers):
        return [expected(make, it) for it in numbers] if np.ndim(numbers) else make(int(numbers))

    def of_step(make, empty):
        is_step = np.asarray(batch.id) >= 0
        return expected(lambda n: make(n + 1) if n else empty, batch.obs.n * is_step)

    for key in {"obs", "next_obs"} & batch.keys():
        assert lists(batch[key].tokens) == expected(tokens_of, batch[key].n)
    assert lists(batch.action) == of_step(text_of, "")
    assert lists(batch.blob) == of_step(lambda n: tokens_of(n + 1), [])


UNITS = [
    sr.Transitions(),
    sr.Transitions(n_step=3, gamma=0.5),
    sr.Sequences(4, burn_in=1),
    sr.Episodes(),
]


@pytest.mark.filterwarnings("ignore:.*overwrit")
@pytest.mark.parametrize("is_bounded", [False, True])
def test_every_draw_agrees_with_plain_lists(is_bounded):
    rng, numbers, capacity = random.Random(1), itertools.count(1), 4000 if is_bounded else 150
    bound = sr.create(None, STEPS, capacity, lanes=2).nbytes + 100_000 if is_bounded else None
    buffer = sr.create(None, STEPS, capacity, lanes=2, max_bytes=bound)
    writers = [buffer.writer(), buffer.writer()]
    for _ in range(3):
        for writer in writers:
            play(writer, numbers, rng, 250 if is_bounded else 60)
        steps = buffer.read()
        check(steps)
        for ids in ([*steps.id[:5], -1], steps.id[:6].reshape(2, 3), steps.id[0]):
            check(buffer.get(ids))
        orders = [sr.Uniform(), sr.Prioritized(), sr.Fifo(), sr.Epochs()]
        for unit, order in itertools.product(UNITS, orders):
            sampler = buffer.sampler(unit, order, seed=rng.randrange(99))
            check(sampler.sample(3))
            with sampler.lease(2) as lease:
                check(lease[1])
        for unit in UNITS:
            mix = sr.mix([buffer.sampler(unit, seed=lane, lanes=[lane]) for lane in (0, 1)])
            check(next(mix.batches(5, prefetch=1)))
    assert len(buffer) < buffer.steps_written
    assert not is_bounded or (buffer.nbytes <= bound and buffer.steps_written < capacity)


def test_added_steps_go_on_with_their_episode_whatever_their_lengths():
    buffer = sr.create(None, sr.Schema(TOKENS, TEXT), 16)
    rows = {
        "obs": [[1], [1, 2], [], [5]],
        "next_obs": [[1, 2], [], [3], [6]],
        "action": list("abcd"),
    }
    buffer.writer().extend(rows | dict.fromkeys(["reward", "terminated", "truncated"], [0] * 4))
    assert buffer.read().episode.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("column", [list, tuple, sr.Ragged])
def test_a_vector_writer_takes_last_observations_as_it_takes_the_others(column):
    buffer = sr.create(None, sr.Schema({"x": TOKENS}, TEXT), 16, lanes=2)
    with buffer.vector_writer(2, autoreset="same_step") as writer:
        writer.reset({"x": column([[1], []])})
        info = {"final_obs": {"x": column([[2, 3], [4, 5, 6]])}}
        writer.step(["a", "b"], {"x": column([[], [7]])}, [0, 0], [1, 1], [0, 0], info)
        writer.step(["c"], {"x": column([[8]])}, [0], [0], [0], {}, envs=[1])
    steps = buffer.read()
    assert lists(steps.obs.x) == [[1], [], [7]]
    assert lists(steps.next_obs.x) == [[2, 3], [4, 5, 6], [8]]


def test_a_draw_is_whole_while_a_writer_goes_round():
    buffer, numbers = sr.create(None, STEPS, 24), itertools.count(1)
    writer = buffer.writer()
    play(writer, numbers, random.Random(0), 24)
    thread = threading.Thread(target=play, args=(writer, numbers, random.Random(0), 1500))
    thread.start()
    while thread.is_alive():
        check(buffer.sample(300))


def test_a_lease_views_an_array_in_the_buffer():
    buffer = table(x=POINTS, s=TEXT)
    buffer.writer().extend({"x": [[[1, 2], [3, 4]], []], "s": ["a", ""]})
    with buffer.sampler(order=sr.Fifo()).lease(2) as lease:
        assert (lists(lease[0].x), lease[0].s, lease[1].x.shape) == ([[1, 2], [3, 4]], "a", (0, 2))
        assert np.shares_memory(lease[0].x, lease[0].x) and not lease[0].x.flags.writeable


def test_out_fills_the_fixed_keys_only():
    buffer = table(n=sr.Field((), "int64"), x=TOKENS)
    buffer.writer().add({"n": 5, "x": [1, 2]})
    sampler, out = buffer.sampler(), np.zeros(2, "int64")
    assert lists(sampler.sample(2, out={"n": out}).x) == [[1, 2]] * 2 and out.tolist() == [5, 5]
    for bad in (sampler.sample(2), {"x": np.zeros((2, 2), "int32")}):
        with pytest.raises(sr.SchemaError, match=r'"x" varies'):
            sampler.sample(2, out=bad)


def test_a_mix_refuses_a_field_that_varies_in_one_buffer_only():
    with pytest.raises(sr.SchemaError, match=r'"x".*varying'):
        sr.mix([table(x=TOKENS).sampler(), table(x=sr.Field((), "int32")).sampler()])


@pytest.mark.parametrize(("field", "goal"), [(TEXT, "x".__mul__), (TOKENS, lambda n: [n] * n)])
def test_hindsight_takes_goals_that_vary(field, goal):
    def reward(achieved, desired):
        return [float(a == b) for a, b in zip(lists(achieved), lists(desired), strict=True)]

    buffer = sr.create(None, sr.Schema({"achieved_goal": field, "desired_goal": field}, TEXT), 8)
    with buffer.writer() as writer:
        writer.reset({"achieved_goal": goal(0), "desired_goal": goal(9)})
        for n in (1, 2, 3):
            writer.step("go", {"achieved_goal": goal(n), "desired_goal": goal(9)}, 0, n == 3, False)
    sampler = buffer.sampler(hindsight=sr.Hindsight(reward, k=1, goals="final"), seed=0)
    batch = sampler.sample(40)
    desired = lists(batch.obs.desired_goal)
    assert set(map(len, desired)) == {3, 9} and desired == lists(batch.next_obs.desired_goal)
    assert batch.reward.tolist() == reward(batch.next_obs.achieved_goal, batch.obs.desired_goal)
    assert batch.reward.any()
    with sampler.lease(1) as lease:
        assert lists(lease[0].obs.desired_goal) in (goal(3), goal(9))


def test_damaged_text_is_an_error(tmp_path):
    buffer = sr.create(tmp_path / "buffer", sr.Schema.table({"note": TEXT}), 4)
    buffer.writer().add({"note": "a marker"})
    with (tmp_path / "buffer").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[mapped.find(b"a marker")] = 0xFF
    for read in (buffer.read, lambda: buffer.sample(1), lambda: buffer.sampler().lease(1)[0]):
        with pytest.raises(sr.FormatError, match=r"note.*damaged"):
            read()


class Spelling(gym.Env):
    """Shows its last word, and that word's letters as numbers. The third word ends an episode."""

    action_space = spaces.Text(5, charset="abé")

    def __init__(self, stack=False):
        letters = spaces.Sequence(spaces.Discrete(256), stack=stack)
        self.observation_space = spaces.Dict(
            word=spaces.Text(5, min_length=0, charset="abé"), letters=letters
        )

    def show(self, word):
        make = np.array if self.observation_space["letters"].stack else tuple
        return {"word": word, "letters": make(list(map(ord, word)))}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.show(""), {}

    def step(self, action):
        self.steps += 1
        info = {"echo": action} if len(action) > 1 else {}
        return self.show(action), 0.0, self.steps == 3, False, info


def check_spelling(steps):
    assert len(steps) >= 6 and lists(steps.action) == lists(steps.next_obs.word)
    assert lists(steps.echo) == [word if len(word) > 1 else "-" for word in steps.action]
    assert not any(steps.obs.word[steps.step == 0])
    for obs in (steps.obs, steps.next_obs):
        assert lists(obs.letters) == [list(map(ord, word)) for word in obs.word]


@pytest.mark.parametrize("stack", [False, True])
def test_an_env_of_text_and_sequences_is_recorded(stack):
    schema = sr.Schema.from_env(Spelling(stack), max_length=5, extras={"echo": TEXT})
    assert schema.obs["letters"] == sr.Field((None,), "int64", max_length=5)
    assert schema.action == sr.Field((), "str", max_length=10)
    buffer = sr.create(None, schema, 32)
    env = Record(Spelling(stack), buffer, defaults={"echo": "-"})
    for _ in range(2):
        env.reset()
        for word in ("a", "ééééé", "ab"):
            env.step(word)
    check_spelling(buffer.read())


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_vector_env_of_text_and_sequences_is_recorded(mode, stack):
    envs = gym.vector.SyncVectorEnv([lambda: Spelling(stack)] * 2, autoreset_mode=mode)
    schema = sr.Schema.from_env(envs, max_length=5, extras={"echo": TEXT})
    buffer = sr.create(None, schema, 64, lanes=2)
    envs = RecordVector(envs, buffer, defaults={"echo": "-"})
    envs.action_space.seed(0)
    envs.reset()
    for _ in range(9):
        ended = envs.step(envs.action_space.sample())[2]
        if ended.any() and mode == gym.vector.AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": ended})
    check_spelling(buffer.read())


def test_a_sequence_needs_a_max_length_and_entries_of_one_shape():
    env = Spelling()
    with pytest.raises(sr.SchemaError, match=r"obs/letters.*max_length"):
        sr.Schema.from_env(env)
    env.observation_space = spaces.Sequence(spaces.Text(3))
    with pytest.raises(sr.SchemaError, match="Sequence of Text"):
        sr.Schema.from_env(env, max_length=4)


def test_an_example_shows_text():
    schema = sr.Schema.from_example({"a": "words", "b": np.str_("")})
    assert schema.fields == dict.fromkeys("ab", sr.Field((), "str"))
