"""Files as people write them with h5py."""

import h5py
import numpy as np
import pytest

import stepring as sr
from filing import assert_holds, transitions, write

pytestmark = pytest.mark.filterwarnings("error")
STEPS = transitions()
DONE = STEPS["terminated"] | STEPS["truncated"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.h5"


def without(*keys):
    return {key: values for key, values in STEPS.items() if key not in keys}


@pytest.mark.parametrize(
    "names",
    [
        "observations actions rewards next_observations terminals timeouts",
        "state action reward next_state terminated truncated",
        "States Actions Rewards NextStates Terminations Truncations",
        "obs act rew obs_next terminal timeout",
        "obs acts rews obs2 is_terminal is_truncated",
        "s a r s_ done truncated",
        "observation action reward new_obs dones time_outs",
    ],
)
def test_usual_spellings(path, names):
    assert_holds(sr.load(write(path, dict(zip(names.split(), STEPS.values(), strict=True)))), STEPS)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip", "shuffle": True, "fletcher32": True},
        {"compression": "lzf"},
        {"compression": "lzf", "shuffle": True},
        {"compression": "gzip", "compression_opts": 9},
        {"chunks": True},
    ],
)
def test_filters_byte_order_and_appended_rows(path, options, libver):
    steps = transitions([700, 1, 900])
    with h5py.File(path, "w", libver=libver, userblock_size=512, track_order=True) as file:
        for key, values in steps.items():
            row, dtype = values.shape[1:], values.dtype.newbyteorder(">")
            dataset = file.create_dataset(key, (0, *row), dtype, maxshape=(None, *row), **options)
            for part in np.array_split(values, 7):
                dataset.resize(len(dataset) + len(part), axis=0)
                dataset[-len(part) :] = part
    buffer = sr.load(path)
    assert_holds(buffer, steps)
    assert buffer.read().obs.dtype == np.float32


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "u1", "i8"])
def test_flags_as_numbers_in_columns(path, dtype):
    columns = {key: STEPS[key].astype(dtype)[:, None] for key in ("terminated", "truncated")}
    assert_holds(
        sr.load(write(path, STEPS | columns | {"reward": STEPS["reward"][:, None]})), STEPS
    )


def test_done_with_timeouts(path):
    columns = without("terminated", "truncated") | {"done": DONE, "timeouts": STEPS["truncated"]}
    assert_holds(sr.load(write(path, columns)), STEPS)


def test_d3rlpy(path):
    columns = {
        "observations": STEPS["obs"],
        "actions": STEPS["action"],
        "rewards": STEPS["reward"],
        "terminals": STEPS["terminated"].astype("f4"),
        "episode_terminals": DONE.astype("f4"),
        "discrete_action": True,
        "version": "1.0",
    }
    assert_holds(sr.load(write(path, columns)), without("next_obs") | {"has_next": ~DONE})


def test_no_successor_is_invented(path):
    columns = {
        "observations": np.array([0, 1, 10, 11], "f4"),
        "actions": np.zeros(4),
        "rewards": np.zeros(4),
        "timeouts": [False, True, False, False],
        "terminals": [False, False, False, True],
    }
    buffer = sr.load(write(path, columns))
    assert_holds(buffer, {"has_next": [1, 0, 1, 0], "next_obs": [1, 0, 11, 0]})
    batch = buffer.sampler(seed=0).sample(200)
    assert set(zip(batch.obs, batch.next_obs, strict=True)) == {(0, 1), (10, 11), (11, 0)}


@pytest.mark.parametrize("lengths", [(4, 3, 5), (1,) * 3000, (2**16, 2, 900)])
def test_seams_without_flags_start_episodes_and_every_step_is_held(path, lengths):
    steps = transitions(lengths)
    steps["terminated"][:] = steps["truncated"][:] = False
    buffer = sr.load(write(path, steps))
    assert_holds(buffer, steps | {"step": np.concatenate([np.arange(n) for n in lengths])})


def test_nan_in_an_observation_is_no_seam(path):
    steps = transitions([5])
    steps["obs"][2] = steps["next_obs"][1] = np.nan
    assert_holds(sr.load(write(path, steps)), steps | {"step": range(5)})


def test_episode_numbers_end_episodes(path):
    columns = without("next_obs", "terminated", "truncated")
    buffer = sr.load(write(path, columns | {"episode": np.repeat([7, 8, 9], [4, 3, 5])}))
    assert_holds(buffer, columns | {"has_next": ~DONE, "episode_": np.repeat([7, 8, 9], [4, 3, 5])})


def test_one_more_observation_than_steps_closes_a_lone_episode(path):
    steps = transitions([6])
    columns = {key: values for key, values in steps.items() if key != "next_obs"}
    columns["obs"] = np.concatenate([steps["obs"], steps["next_obs"][-1:]])
    assert_holds(sr.load(write(path, {f"run_0/{k}": v for k, v in columns.items()})), steps)


def test_dict_observations_inside_a_group(path):
    nested = {f"{key}/{part}": STEPS[key] for key in ("obs", "next_obs") for part in ("a", "b/c")}
    columns = without("obs", "next_obs") | nested
    assert_holds(sr.load(write(path, {f"buffer/{k}": v for k, v in columns.items()})), columns)


def test_a_group_for_each_episode_in_order_of_their_numbers(path):
    steps = transitions([2] * 12)
    groups = {f"traj_{n}/{k}": v[2 * n : 2 * n + 2] for n in range(12) for k, v in steps.items()}
    assert_holds(sr.load(write(path, groups)), steps)


def test_extras_are_kept_and_one_warning_names_the_rest(path):
    write(path, STEPS | {"infos/x": np.ones((12, 2), "i2"), "weight": np.arange(12), "short": [1]})
    with h5py.File(path, "a") as file:
        file["task"] = ["é" * n for n in range(12)]
        file["code"] = np.array([b"ab"] * 12)
        file["record"] = np.zeros(12, "i4,f4")
        file["alias"] = h5py.SoftLink("/infos/x")
    with pytest.warns(UserWarning, match='"record".*"short"') as caught:
        buffer = sr.load(path)
    assert len(caught) == 1
    tasks = [("é" * n).encode() for n in range(12)]
    kept = {"info/x": 1, "alias": 1, "weight_": range(12), "task": tasks, "code": b"ab"}
    assert_holds(buffer, STEPS | kept)


def test_keys_settle_what_is_ambiguous(path):
    write(path, STEPS | {"state": STEPS["obs"] * 2})
    with pytest.raises(sr.FormatError, match=r'"obs" and "state".*keys='):
        sr.load(path)
    assert_holds(sr.load(path, keys={"obs": "obs"}), STEPS | {"state": STEPS["obs"] * 2})


def test_keys_name_what_cannot_be_guessed(path):
    write(path, without("obs", "next_obs") | {"x/now": STEPS["obs"], "later": STEPS["next_obs"]})
    with pytest.raises(sr.FormatError, match=r"x/now.*keys="):
        sr.load(path)
    with pytest.raises(sr.FormatError, match="nowhere"):
        sr.load(path, keys={"obs": "nowhere"})
    assert_holds(sr.load(path, keys={"obs": "x/now", "next_obs": "later"}), STEPS)


def test_a_file_without_rows_keeps_its_fields(path):
    buffer = sr.load(write(path, {key: values[:0] for key, values in STEPS.items()}))
    assert (len(buffer), buffer.schema.obs.shape) == (0, (2,))


def test_a_file_that_h5py_has_open_for_reading_and_any_name(tmp_path):
    path = write(tmp_path / "it's ü {0}.txt", STEPS)
    with h5py.File(path):
        assert_holds(sr.load(str(path)), STEPS)
