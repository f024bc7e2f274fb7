"""Vector writers record what each real environment saw, in every autoreset mode."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, TimeAwareObservation

import stepring as sr
from notation import assert_same, every, filled, pairs, scalar_schema

NO = [False, False, False]


class Witness(gym.Wrapper):
    """Notes the true transitions from inside the vector env, below its autoreset."""

    def __init__(self, env):
        super().__init__(env)
        self.rows = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        self.time = 0
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, _ = outcome = self.env.step(action)
        row = {"obs": self.obs, "next_obs": obs}
        row = {
            key: dict(zip("012", value, strict=True)) if isinstance(value, tuple) else value
            for key, value in row.items()
        }
        flags = {"terminated": terminated, "truncated": truncated}
        self.rows.append(
            row | flags | {"action": action, "reward": np.float32(reward), "step": self.time}
        )
        self.obs, self.time = obs, self.time + 1
        return outcome


def cartpole():
    return gym.make("CartPole-v1", max_episode_steps=18)


ENVS = {
    "box": (cartpole, None),
    "dict": (lambda: TimeAwareObservation(cartpole(), flatten=False, normalize_time=True), None),
    "tuple": (lambda: gym.make("Blackjack-v1"), None),
    "stack": (lambda: FrameStackObservation(cartpole(), 3), 3),
    "continuous": (lambda: gym.make("Pendulum-v1", max_episode_steps=7), None),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ENVS)
def test_each_lane_holds_what_its_env_saw(kind, mode):
    make, stack = ENVS[kind]
    envs = SyncVectorEnv([lambda: Witness(make())] * 3, autoreset_mode=mode, copy=False)
    envs.action_space.seed(0)
    buffer = sr.create(None, sr.Schema.from_env(envs, stack=stack), 900, lanes=3)
    ids = []
    with buffer.vector_writer(envs) as writer:
        writer.reset(envs.reset(seed=0)[0])
        for time in range(80):
            action = envs.action_space.sample()
            outcome = envs.step(action)
            ids.append(writer.step(action, *outcome))
            ended = outcome[2] | outcome[3]
            if time == 36:
                writer.reset(envs.reset()[0])
            elif mode == AutoresetMode.DISABLED and ended.any():
                writer.reset(envs.reset(options={"reset_mask": ended})[0], envs=ended)
        lanes = writer.lanes
    for env, lane, written in zip(envs.envs, lanes, np.transpose(ids), strict=True):
        steps = buffer.read(lane)
        assert_same(steps, sr.Batch(env.rows), ["id", "lane", "episode", "priority", "has_next"])
        assert steps.id.tolist() == written[written != -1].tolist()
        assert (steps.terminated | steps.truncated).sum() >= 3


@pytest.mark.parametrize("vectorization", ["async", "vector_entry_point"])
def test_other_vector_envs_tell_their_mode(vectorization):
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode=vectorization)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    buffer = sr.create(None, sr.Schema.from_env(envs), 400, lanes=2)
    with buffer.vector_writer(envs) as writer:
        writer.reset(envs.reset(seed=0)[0])
        for _ in range(60):
            writer.step([1, 1], *envs.step(np.array([1, 1])))
    envs.close()
    steps = buffer.read()
    assert steps.terminated.sum() == buffer.stats()["episodes"] == len(envs.return_queue) > 5
    assert (steps.reward == 1).all()
    assert buffer.stats()["mean_return"] == pytest.approx(np.mean(envs.return_queue), rel=0.1)


def three(autoreset, **obs_options):
    buffer = sr.create(None, scalar_schema(**obs_options), 90, lanes=3)
    writer = buffer.vector_writer(3, autoreset=autoreset)
    writer.reset([0, 100, 200])
    return buffer, writer


def by_env(buffer, writer):
    return [pairs(buffer.read(lane)) for lane in writer.lanes]


def test_the_row_after_an_end_only_starts_the_next_episode():
    buffer = sr.create(None, scalar_schema(), 10)
    writer = buffer.vector_writer(1, autoreset="next_step")
    writer.reset([0])
    ids = [writer.step([0], [obs], [obs], [obs == 1], [False])[0] for obs in (1, 10, 11)]
    assert (pairs(buffer.read()), len(buffer)) == ([(0, 1), (10, 11)], 2)
    assert ids == [buffer.read().id[0], -1, buffer.read().id[1]]


@pytest.mark.parametrize(
    "final", [np.array([None, 101, None]), np.array([-5, 101, -5]), [None, 101, None]]
)
def test_the_final_observation_is_read_where_a_flag_is_set(final):
    buffer, writer = three("same_step")
    writer.step([0] * 3, [1, 110, 201], [0] * 3, NO, [False, True, False], {"final_obs": final})
    writer.step([0] * 3, [2, 111, 202], [0] * 3, NO, NO)
    assert by_env(buffer, writer) == [
        [(0, 1), (1, 2)],
        [(100, 101), (110, 111)],
        [(200, 201), (201, 202)],
    ]


@pytest.mark.parametrize(
    "info",
    [
        {"final_observation": np.array([None, 101, None])},
        {"final_observation": np.array([0, 101, 0]), "_final_observation": [False, True, False]},
        [{}, {"terminal_observation": 101}, {}],
        ({}, {"final_obs": 101}, {}),
    ],
)
def test_the_final_observation_has_older_names_and_forms(info):
    buffer, writer = three("same_step")
    writer.step([0] * 3, [1, 110, 201], [0] * 3, NO, [False, True, False], info)
    assert by_env(buffer, writer)[1] == [(100, 101)]


@pytest.mark.parametrize("stack", [1, 2])
@pytest.mark.parametrize(
    "info",
    [{}, [{}] * 3, {"final_obs": np.array([None] * 3)}, {"final_obs": [7] * 3, "_final_obs": NO}],
)
def test_a_step_without_a_final_observation_is_kept_with_no_successor(info, stack):
    buffer, writer = three("same_step", stack=stack)
    writer.step(
        [0] * 3, [10, 110, 201], [1, 2, 3], [True, False, False], [False, True, False], info
    )
    writer.step([0] * 3, [11, 111, 202], [4, 5, 6], NO, NO, info)
    steps = buffer.read()
    assert steps.has_next.tolist() == [False, True, False, True, True, True]
    assert steps.obs.reshape(6, -1)[:, -1].tolist() == [0, 10, 100, 110, 200, 201]
    assert every(buffer).reward.tolist() == [1, 4, 5, 3, 6]


def test_a_forgotten_info_is_pointed_out_and_a_short_one_is_refused():
    buffer, writer = three("same_step")
    ending = [0] * 3, [1, 110, 201], [0] * 3, NO, [False, True, False]
    with pytest.warns(UserWarning, match="no info"):
        writer.step(*ending)
    with pytest.raises(sr.SchemaError, match="final_obs has no such row"):
        writer.step(*ending, {"final_obs": [5]})
    assert len(buffer) == 3


def test_a_first_observation_may_come_through_step_unless_it_ends_an_episode():
    buffer = sr.create(None, scalar_schema(), 90, lanes=3)
    writer = buffer.vector_writer(3, autoreset="next_step")
    assert writer.step([0], [100], [0], [False], [False], envs=[1]).tolist() == [-1]
    ids = writer.step([0, 0], [0, 101], [0, 0], NO[:2], NO[:2], envs=[0, 1])
    assert (ids >= 0).tolist() == [False, True]
    with pytest.raises(sr.EpisodeError):
        writer.step([0], [200], [0], [True], [False], envs=[2])
    assert by_env(buffer, writer) == [[], [(100, 101)], []]


def test_extras_may_have_gymnasiums_masks_and_gaps_where_a_row_is_no_step():
    extras = {"cost": {"won": sr.Field((), "bool")}}
    buffer = sr.create(None, scalar_schema(extras), 20, lanes=2)
    writer = buffer.vector_writer(2, autoreset="next_step")

    def step(won, ends=(False, False)):
        cost = {"won": np.array(won, object), "_won": np.not_equal(won, None)}
        writer.step([0, 0], [0, 0], [0, 0], ends, NO[:2], extras={"cost": cost})

    writer.reset([0, 0])
    step([np.True_, np.False_], [True, False])
    step([None, np.True_])
    with pytest.raises(sr.SchemaError, match=r"'cost/won' is missing.*row 1"):
        step([np.True_, None])
    assert buffer.read().cost.won.tolist() == [True, False, True]


def test_extend_fills_the_lane_of_one_env_and_leaves_its_episode_open():
    buffer, writer = three("disabled")
    writer.extend(filled("5 6 7")[0].read(), env=1)
    writer.step([0] * 3, [1, 8, 201], [0] * 3, NO, NO)
    assert by_env(buffer, writer)[1] == [(5, 6), (6, 7), (7, 8)]
    with pytest.raises(sr.SchemaError, match="env is 3"):
        writer.extend({}, env=3)


@pytest.mark.parametrize("steps", [1, 2, 30])
@pytest.mark.parametrize("options", [{}, {"stack": 3}, {"compression": "lossless"}])
def test_extending_all_envs_is_extending_each(steps, options):
    schema = sr.Schema(sr.Field(4, "uint8", **options), sr.Field((), "int64"))
    source, random = sr.create(None, schema, 2000), np.random.default_rng(steps)
    with source.writer() as writer:
        while len(source) < 15 * steps:
            writer.reset(random.integers(0, 9, 4))
            for is_last in [False] * random.integers(12) + [True]:
                writer.step(len(source), random.integers(0, 9, 4), 1.0, is_last, False)
    together, apart = (sr.create(None, schema, 200, lanes=5) for _ in range(2))
    all_envs, each_env = (it.vector_writer(5, autoreset="disabled") for it in (together, apart))
    # An env goes on from its last call, and env 1 begins where env 0 ends.
    for rows in np.arange(15 * steps).reshape(5, 3, steps).swapaxes(0, 1):
        ids = [each_env.extend(source.read()[own], env=env) for env, own in enumerate(rows)]
        assert all_envs._extend_all(source.read()[rows.ravel()]).tolist() == np.ravel(ids).tolist()
    assert_same(together.read(), apart.read())
    with pytest.raises(sr.SchemaError, match="5 envs cannot share 7 rows"):
        all_envs._extend_all(source.read()[:7])


def test_without_autoreset_an_ended_env_must_be_reset():
    buffer, writer = three("disabled")
    writer.step([0] * 3, [1, 101, 201], [0] * 3, [False, False, True], NO)
    with pytest.raises(sr.EpisodeError, match="reset"):
        writer.step([0] * 3, [2, 102, 202], [0] * 3, NO, NO)
    assert len(buffer) == 3


def test_indices_take_rows_for_those_envs_and_a_mask_rows_for_all():
    buffer, writer = three("next_step")
    ids = writer.step([0, 0], [201, 1], [0, 0], [True, False], NO[:2], envs=[2, 0], priority=[2, 3])
    assert buffer.get(ids).next_obs.tolist() == [201, 1]
    assert buffer.get(ids).priority.tolist() == pytest.approx([2, 3])
    writer.step([0] * 3, [-1, 101, 210], [0] * 3, NO, NO, envs=np.array([False, True, True]))
    writer.reset([50], envs=[0])
    writer.step([], [], [], [], [], envs=[])
    writer.step([0] * 3, [51, 102, 211], [0] * 3, NO, NO)
    assert by_env(buffer, writer) == [
        [(0, 1), (50, 51)],
        [(100, 101), (101, 102)],
        [(200, 201), (210, 211)],
    ]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_envs_that_answer_in_any_order(mode):
    envs = [SyncVectorEnv([lambda: Witness(cartpole())], autoreset_mode=mode) for _ in range(4)]
    buffer = sr.create(None, sr.Schema.from_env(envs[0]), 800, lanes=4)
    writer, rng = buffer.vector_writer(4, autoreset=mode), np.random.default_rng(0)
    writer.reset([env.reset(seed=seed)[0][0] for seed, env in enumerate(envs)])
    for _ in range(100):
        ready, actions = rng.permutation(4)[:2], rng.integers(2, size=2)
        *outcome, infos = zip(
            *(envs[e].step(actions[[k]]) for k, e in enumerate(ready)), strict=True
        )
        obs, reward, terminated, truncated = map(np.concatenate, outcome)
        info = {"final_obs": np.concatenate([i.get("final_obs", [None]) for i in infos])}
        writer.step(actions, obs, reward, terminated, truncated, info, envs=ready)
        for e in ready[terminated | truncated] if mode == AutoresetMode.DISABLED else ():
            writer.reset(envs[e].reset()[0], envs=[e])
    for env, lane in zip(envs, writer.lanes, strict=True):
        ignore = ["id", "lane", "episode", "priority", "has_next"]
        assert_same(buffer.read(lane), sr.Batch(env.envs[0].rows), ignore)


def test_add_takes_a_whole_transition_for_each_env():
    buffer, writer = three("disabled")
    row = {"action": [0] * 3, "reward": [0] * 3, "terminated": NO, "truncated": NO}
    writer.add(row | {"obs": [0, 100, 200], "next_obs": [1, 101, 201]})
    writer.add(row | {"obs": [1, 150, -1], "next_obs": [2, 151, -1]}, envs=[True, True, False])
    assert by_env(buffer, writer) == [[(0, 1), (1, 2)], [(100, 101), (150, 151)], [(200, 201)]]
    assert buffer.read().step.tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("envs", [[0, 3], [1, 1], [-1, 0], [True, False], [0.5, 1]])
def test_a_wrong_choice_of_envs_is_refused(envs):
    buffer, writer = three("next_step")
    with pytest.raises(sr.SchemaError, match="env"):
        writer.step([0, 0], [1, 1], [0, 0], NO[:2], NO[:2], envs=envs)
    assert len(buffer) == 0


@pytest.mark.parametrize("obs", [[1, 101, 201.5], [1, 101], [[0, 1], [100, 101], [7, 201]]])
def test_a_fault_in_one_env_writes_to_no_lane_and_cuts_them_all(obs):
    buffer, writer = three("next_step", stack=2)
    with pytest.raises(sr.SchemaError, match="obs"):
        writer.step([0] * 3, obs, [0] * 3, NO, NO)
    with pytest.raises(sr.EpisodeError):
        writer.step([0], [2], [0], [False], [False], envs=[0])
    assert buffer.steps_written == 0


def test_lanes_are_claimed_all_or_none():
    buffer = sr.create(None, scalar_schema(), 40, lanes=4)
    single = buffer.writer(1)
    with pytest.raises(sr.NoFreeLane):
        buffer.vector_writer(4, autoreset="disabled", timeout=0)
    with buffer.vector_writer(3, autoreset="disabled", timeout=0) as writer:
        assert sorted(writer.lanes) == [0, 2, 3]
    single.close()
    assert len(buffer.vector_writer(4, autoreset="disabled", timeout=0).lanes) == 4
    with pytest.raises((sr.NoFreeLane, sr.SchemaError), match="lanes"):
        buffer.vector_writer(5, autoreset="disabled")


@pytest.mark.parametrize("autoreset", [None, "sometimes"])
def test_the_mode_is_never_guessed(autoreset):
    with pytest.raises(sr.SchemaError, match="autoreset"):
        sr.create(None, scalar_schema(), 10).vector_writer(1, autoreset=autoreset)
