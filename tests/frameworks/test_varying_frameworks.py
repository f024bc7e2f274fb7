"""Text and fields of varying length in PyTorch, JAX and PettingZoo."""

import jax
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces

import stepring as sr
from stepring.pettingzoo import RecordParallel, agent_schema, joint_schema
from stepring.torch import Dataset

ITEMS = [[1, 2, 3], [], [4]]


def lists(ragged):
    return [item.tolist() for item in ragged]


def filled():
    fields = {"x": sr.Field((None,), "float32", max_length=3), "s": sr.Field((), "str")}
    buffer = sr.create(None, sr.Schema.table(fields), 8)
    tensors = [torch.tensor(item, dtype=torch.float64, requires_grad=True) for item in ITEMS]
    buffer.writer().extend({"x": tensors, "s": ["a", "", "é"]})
    return buffer


def test_the_parts_of_a_ragged_become_tensors():
    buffer = filled()
    batch = buffer.read().to_torch(dtype=torch.float16)
    assert (batch.x.values.dtype, batch.x.offsets.dtype) == (torch.float16, torch.int64)
    assert torch.equal(batch.x.lengths, torch.tensor([3, 0, 1])) and batch.s[2] == "é"
    assert torch.equal(batch.x.padded(value=-1)[2], torch.tensor([4, -1, -1]).half())
    picked = sr.Batch.cat([batch[torch.tensor([2, 0])], batch[1:2]])
    assert lists(picked.x) == [[4], [1, 2, 3], []] and torch.is_tensor(picked.x.offsets)
    picked[2] = batch[2]
    buffer.writer().extend(picked)
    assert lists(buffer.read().x) == [*ITEMS, [4], [1, 2, 3], [4]]


def test_a_data_loader_brings_them_from_its_workers():
    dataset = Dataset(filled(), 3, order=sr.Epochs(), seed=0)
    (batch,) = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1)
    assert torch.is_tensor(batch.x.values)
    assert sorted(zip(batch.s, lists(batch.x), strict=True)) == [
        ("", []),
        ("a", [1, 2, 3]),
        ("é", [4]),
    ]


def test_a_ragged_is_a_pytree():
    batch = jax.jit(lambda it: it)(sr.Batch({"x": filled().read().x}))
    assert isinstance(batch.x.values, jax.Array) and lists(batch.x) == ITEMS
    assert batch.x.padded().tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0]]


class Chat(pettingzoo.ParallelEnv):
    """Each agent sees the length of its own words, as so many ones. "b" leaves after one step."""

    possible_agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Sequence(spaces.Discrete(2), stack=True)

    def action_space(self, agent):
        return spaces.Text(4)

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return {"a": [], "b": [0]}, {}

    def step(self, actions):
        ends = {agent: agent == self.agents[-1] for agent in actions}
        self.agents = self.agents[:-1]
        obs = {agent: np.ones(len(word), int) for agent, word in actions.items()}
        return obs, dict.fromkeys(actions, 0), ends, dict.fromkeys(actions, False), {}


def test_agents_that_are_absent_have_empty_values():
    joint = sr.create(None, joint_schema(Chat(), max_length=4), 8)
    apart = sr.create(None, agent_schema(Chat(), max_length=4), 8)
    env = RecordParallel(RecordParallel(Chat(), joint), {"a": apart})
    env.reset()
    env.step({"a": "x", "b": "yy"})
    env.step({"a": "zzz"})
    assert joint.read().action.b.tolist() == ["yy", ""]
    assert lists(joint.read().next_obs.b) == [[1, 1], []]
    assert lists(apart.read().next_obs) == [[1], [1, 1, 1]]
