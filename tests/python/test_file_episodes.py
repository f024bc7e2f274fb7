"""However a file marks its episodes, they load as they were, or the file is refused."""

import h5py
import numpy as np
import pytest

import stepring as sr
from filing import assert_holds, load_quietly, transitions, write

pytestmark = pytest.mark.filterwarnings("error")
STEPS = transitions()
TERMINATED, TRUNCATED = STEPS["terminated"], STEPS["truncated"]
DONE = TERMINATED | TRUNCATED
STEP = np.array([0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3, 4])
PLAIN = {key: STEPS[key] for key in ("obs", "action", "reward")}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "steps.h5"


@pytest.mark.parametrize(
    "flags",
    [
        {"terms": TERMINATED, "truncs": TRUNCATED},
        {"done": DONE, "time_limit": TRUNCATED},
        {"dones": TERMINATED, "episode_dones": DONE},
        {"dones": DONE, "not_dones": 0.99 * ~TERMINATED},
        {"not_done": 1.0 - DONE, "timeouts": TRUNCATED},
        {"terminals": TERMINATED, "infos/TimeLimit.truncated": TRUNCATED},
        {"terminals": DONE, "infos/TimeLimit.truncated": TRUNCATED},
        {"dones": DONE, "infos/timeout": TRUNCATED},
    ],
    ids=" ".join,
)
def test_flags_as_people_combine_them(path, flags):
    expected = {"terminated": TERMINATED, "truncated": TRUNCATED, "has_next": ~DONE}
    assert_holds(sr.load(write(path, PLAIN | flags)), PLAIN | expected)


@pytest.mark.parametrize(
    "marker",
    [
        {"infos/episode_id": np.cumsum(STEP == 0)},
        {"episode_starts": STEP == 0},
        {"timestep": STEP + 1},
        {"episode_end": DONE},
        {"meta/episode_ends": [4, 7, 12]},
        {"episode_ends": [3, 6, 11]},
        {"episode_starts": [0, 4, 7]},
        {"traj_lengths": [4, 3, 5]},
    ],
    ids=" ".join,
)
def test_markers_and_lists_end_episodes(path, marker):
    assert_holds(sr.load(write(path, PLAIN | marker)), {"step": STEP, "has_next": ~DONE})


def test_an_episode_that_starts_where_the_last_was_cut(path):
    still = {"obs": np.zeros(12), "next_obs": np.zeros(12), "episode": np.cumsum(STEP == 0)}
    assert_holds(sr.load(write(path, PLAIN | still)), {"step": STEP, "has_next": True})


@pytest.mark.parametrize(
    ("known", "name", "values", "key"),
    [
        ({"next_obs": STEPS["next_obs"], "truncated": TRUNCATED}, "fell", TERMINATED, "terminated"),
        ({"done": DONE}, "hitTimeLimit", TRUNCATED, "truncated"),
        ({"done": DONE}, "masks", 1.0 - TERMINATED, "not_done"),
        ({"timeouts": TRUNCATED}, "infos/game_over", TERMINATED, "terminated"),
    ],
)
def test_a_flag_under_an_unknown_name_is_refused_until_it_is_named(path, known, name, values, key):
    write(path, PLAIN | known | {name: values})
    with pytest.raises(sr.FormatError, match=f"--key {key}={name}"):
        sr.load(path)
    assert_holds(sr.load(path, keys={key: name}), {"terminated": TERMINATED, "step": STEP})
    assert_holds(sr.load(path, keys={"kept": name}), {"kept": values})


def test_extras_that_only_resemble_flags_are_kept(path):
    extras = {"was_done": DONE, "last_action": STEP % 2, "subtask_done": np.arange(12) > 5}
    extras |= {"success": TERMINATED, "info/step": STEP % 2, "info/_episode": DONE}
    assert_holds(sr.load(write(path, PLAIN | {"done": DONE} | extras)), extras | {"step": STEP})


@pytest.mark.parametrize("flags", [{}, {"terminals": np.zeros(12)}])
def test_a_file_without_an_end_needs_the_length_of_its_episodes(path, flags):
    write(path, PLAIN | flags)
    with pytest.raises(sr.FormatError, match=r"episode_length.*--episode-length"):
        sr.load(path)
    with pytest.raises(sr.SchemaError, match="episode_length"):
        sr.load(path, episode_length=0)
    step = np.arange(12) % 5
    expected = {
        "step": step,
        "truncated": step == 4,
        "has_next": (step != 4) & (np.arange(12) < 11),
    }
    assert_holds(sr.load(path, episode_length=5), expected)


@pytest.mark.parametrize("seed", range(8))
def test_the_length_counts_from_the_last_end(path, seed):
    lengths = np.random.default_rng(seed).integers(1, 7, 30)
    steps = transitions(lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    is_short = (steps["terminated"] | steps["truncated"]) & (step < 5)
    if seed % 2:  # seams alone tell the short episodes
        steps["terminated"] = np.zeros_like(is_short)
    else:
        steps["terminated"] = is_short
        del steps["next_obs"]
    del steps["truncated"]
    buffer = sr.load(write(path, steps), episode_length=6)
    assert_holds(buffer, steps | {"step": step, "truncated": step == 5})


def test_successors_in_narrower_floats_cut_nothing_and_lose_no_precision(path):
    obs = np.arange(13) / 7 + 0.1
    columns = {"obs": obs[:-1], "next_obs": obs[1:].astype("f4"), "done": DONE}
    assert_holds(sr.load(write(path, PLAIN | columns)), {"obs": obs[:-1], "step": STEP})


def test_the_newest_step_of_a_ring_has_no_successor(path):
    buffer = load_quietly(write(path, PLAIN | {"done": DONE, "ptr": 9}))
    assert_holds(buffer, {"has_next": ~DONE & (np.arange(12) != 8)})


def test_a_closing_observation_closes_only_the_last_episode_of_its_group(path):
    columns = PLAIN | {"obs": np.arange(13), "done": DONE}
    buffer = sr.load(write(path, {f"run_0/{key}": values for key, values in columns.items()}))
    assert_holds(buffer, {"has_next": ~DONE | (np.arange(12) == 11)})


@pytest.mark.parametrize("where", ["attribute", "scalar", "list"])
def test_one_flag_for_a_whole_episode(path, where):
    with h5py.File(path, "w") as file:
        for number, flag in enumerate([True, False]):
            group = file.create_group(f"ep_{number}")
            group.update(obs=[0, 1], actions=[0, 0], rewards=[0, 0])
            target = group.attrs if where == "attribute" else group
            target["terminated"] = [flag] if where == "list" else flag
    assert_holds(sr.load(path), {"terminated": [0, 1, 0, 0], "step": [0, 1, 0, 1]})


# Two episodes, with a row for each observation. The first terminates.
OBS = [0, 1, 2, 10, 11]
RLDS = {"action": [5, 6, 0, 7, 0], "reward": [1, 2, 0, 3, 0], "is_first": [1, 0, 0, 1, 0]}
RLDS |= {"observation": OBS, "is_last": [0, 0, 1, 0, 1], "is_terminal": [0, 0, 1, 0, 0]}
DM_ENV = {"observation": OBS, "action": [0, 5, 6, 0, 7], "reward": [0, 1, 2, np.nan, 3]}
DM_ENV |= {"step_type": [0, 1, 2, 0, 2], "discount": [1, 1, 0, 1, 1]}
D3RLPY = {"observations": OBS, "actions": [5, 6, 8, 7, 9], "rewards": [0, 1, 2, 0, 3]}
D3RLPY |= {"terminals": [0, 0, 1, 0, 0], "episode_terminals": [0, 0, 1, 0, 1]}
D3RLPY |= {"discrete_action": True}
THREE = {"obs": [0, 1, 10], "action": [5, 6, 7], "reward": [1, 2, 3]}
THREE |= {"terminated": [0, 1, 0], "truncated": [0, 0, 1]}


@pytest.mark.parametrize("columns", [RLDS, DM_ENV, D3RLPY], ids=["RLDS", "dm_env", "d3rlpy 0"])
def test_a_row_that_is_only_an_observation_is_no_step(path, columns):
    assert_holds(sr.load(write(path, columns)), THREE | {"next_obs": [1, 2, 11], "has_next": True})


def test_a_last_row_with_a_reward_could_be_a_step(path):
    write(path, RLDS | {"reward": [1, 2, 9, 3, 0]})
    with pytest.raises(sr.FormatError, match=r"episode_done=is_last.*is_last=is_last"):
        sr.load(path)
    assert_holds(sr.load(path, keys={"is_last": "is_last"}), THREE)
    assert_holds(sr.load(path, keys={"episode_done": "is_last"}), {"step": [0, 1, 2, 0, 1]})


def test_d3rlpy_1_ends_episodes_at_episode_terminals_alone(path):
    expected = {"obs": OBS, "step": [0, 1, 2, 0, 1], "terminated": [0, 0, 1, 0, 0]}
    columns = D3RLPY | {"version": "1.0"}
    assert_holds(sr.load(write(path, columns | {"terminals": [0, 1, 1, 0, 0]})), expected)
    with pytest.raises(sr.FormatError, match=r"row 0.*d3rlpy"):
        sr.load(write(path, columns | {"terminals": [1, 0, 1, 0, 0]}))
    assert_holds(sr.load(path, keys={"terminated": "terminals"}), expected)
    assert_holds(sr.load(path, keys={"done": "episode_terminals"}), {"step": [0, 0, 1, 0, 1]})


def test_d3rlpy_2(path):
    columns = {"columns": [b"observations"], "num_episodes": 2, "version": "2.1"}
    for number, rows in enumerate([slice(0, 2), slice(2, 3)]):
        for name, key in [
            ("observations_{}_0", "obs"),
            ("actions_{}", "action"),
            ("rewards_{}", "reward"),
        ]:
            columns[name.format(number)] = THREE[key][rows]
        columns[f"terminated_{number}"] = number == 0
    expected = {"obs/0" if key == "obs" else key: values for key, values in THREE.items()}
    assert_holds(sr.load(write(path, columns)), expected | {"has_next": [1, 0, 0]})
