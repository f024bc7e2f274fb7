"""The weights of real models, a Dataset's state, and keys of the info in several agents' steps."""

import itertools
import json

import jax
import numpy as np
import pytest
import torch
from pettingzoo.utils import parallel_to_aec
from test_pettingzoo import Relay, play_parallel
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import stepring as sr
from stepring.pettingzoo import RecordParallel, RecordTurns, agent_schema, joint_schema
from stepring.torch import Dataset


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.BatchNorm1d(2).to(torch.bfloat16) for _ in range(250))
        self.heads = nn.ModuleDict({"a/b": nn.Linear(2, 3), "obs": nn.Linear(2, 3)})
        self.register_buffer("empty", torch.rand(0, 3))
        self.register_buffer("rotations", torch.rand(2, 3, dtype=torch.complex64).T.conj())
        self.register_buffer("edges", torch.rand(3, 3).to_sparse())
        self.register_buffer("mask", torch.rand(9) < 0.5)
        for layer in self.layers:
            nn.init.normal_(layer.weight)


def test_any_state_dict_is_handed_out():
    ours, theirs = Model(), Model()
    with sr.Weights("policy", ours.state_dict()):
        fetched = sr.Weights("policy").fetch()
    assert list(fetched) == list(ours.state_dict())
    assert fetched._metadata == ours.state_dict()._metadata
    theirs.load_state_dict(fetched)
    for state in (fetched, theirs.state_dict()):
        torch.testing.assert_close(state, ours.state_dict(), rtol=0, atol=0)


def test_tied_tensors_are_stored_once_and_jax_trees_keep_their_shape():
    table, tree = torch.rand(500, 500), {"dense": [jax.numpy.ones((2, 3), "bfloat16")]}
    with sr.Weights(None, [table]) as weights:
        weights.publish([table, table.detach(), tree])
        first, second, fetched = weights.fetch()
    assert torch.equal(first, table) and torch.equal(second, table)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), tree, fetched)
    )


@pytest.fixture
def rows():
    buffer = sr.create(None, sr.Schema.table({"x": sr.Field((), "int64")}), 24, lanes=2)
    for lane in range(2):
        buffer.writer(lane).extend({"x": np.arange(12) + 100 * lane})
    return buffer


def taken(batches, count=None):
    return [batch.x.tolist() for batch in itertools.islice(batches, count)]


@pytest.mark.parametrize("order", [sr.Uniform(), sr.Prioritized(), sr.Epochs(), sr.Fifo()])
@pytest.mark.parametrize("done", [0, 2])
def test_a_dataset_goes_on_with_the_very_batches(rows, order, done):
    dataset, resumed = (Dataset(rows, 4, order=order, seed=3) for _ in range(2))
    batches = iter(DataLoader(dataset, batch_size=None))
    taken(batches, done)
    resumed.load_state_dict(json.loads(json.dumps(dataset.state_dict())))
    assert taken(DataLoader(resumed, batch_size=None), 4) == taken(batches, 4)


@pytest.mark.parametrize(("workers", "done"), [(0, 6), (2, 3), (2, 5)])
def test_a_stateful_loader_finishes_its_pass_and_has_the_same_next_one(rows, workers, done):
    def loader():
        dataset = Dataset(rows, 4, order=sr.Epochs(), seed=3)
        return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    first, resumed = loader(), loader()
    batches = iter(first)
    taken(batches, done)
    resumed.load_state_dict(first.state_dict())
    rest = [batch.x.tolist() for batch in iter(lambda: next(batches, None), None)]
    assert len(rest) == 6 - done
    assert taken(resumed) == rest
    assert taken(resumed) == taken(first)


def test_on_a_queue_the_position_stays_the_buffers(rows):
    queue = sr.create(None, rows.schema, 24, queue=True)
    queue.writer().extend({"x": np.arange(8)})
    dataset, resumed = (Dataset(queue, 4, order=sr.Fifo()) for _ in range(2))
    taken(dataset, 1)
    resumed.load_state_dict(dataset.state_dict())
    assert taken(resumed, 1) == [[4, 5, 6, 7]]


def test_a_state_that_the_workers_would_not_have_is_refused(rows):
    dataset, other = (Dataset(rows, 4, order=sr.Epochs()) for _ in range(2))
    taken(DataLoader(dataset, batch_size=None, num_workers=1))
    with pytest.raises(sr.Error, match="StatefulDataLoader"):
        dataset.state_dict()
    taken(other, 1)
    dataset.load_state_dict(other.state_dict())
    with pytest.raises(sr.Error, match="StatefulDataLoader"):
        taken(DataLoader(dataset, batch_size=None, num_workers=1))
    with pytest.raises(sr.SchemaError, match="no state_dict of a Dataset"):
        dataset.load_state_dict({})


# In Relay an observation is the time, and so is the info's "t", which a reset leaves out.
TIME = {"t": sr.Field((), "int64")}
OPTIONS = {"obs_info": TIME, "defaults": {"t": 0}}


def assert_paired(obs):
    assert obs.t.any()
    np.testing.assert_array_equal(obs.t, obs.observation)


def test_an_agents_info_goes_with_its_observation():
    env = Relay(truncates=True)
    joint = sr.create(None, joint_schema(env, obs_info=TIME), 100)
    play_parallel(RecordParallel(env, joint, **OPTIONS))
    for agent in env.possible_agents:
        assert_paired(joint.read().obs[agent])
        assert_paired(joint.read().next_obs[agent])

    shared = sr.create(None, agent_schema(env, obs_info=TIME), 300, lanes=3)
    by_agent = RecordParallel(env, dict.fromkeys(env.possible_agents, shared), **OPTIONS)
    play_parallel(by_agent)
    assert_paired(shared.read().obs)
    assert_paired(shared.read().next_obs)

    turns = sr.create(None, shared.schema, 300, lanes=3)
    game = RecordTurns(parallel_to_aec(env), turns, **OPTIONS)
    game.reset()
    for _ in game.agent_iter():
        game.step(None if any(game.last()[2:4]) else 0)
    assert_paired(turns.read().obs)
    assert_paired(turns.read().next_obs)
