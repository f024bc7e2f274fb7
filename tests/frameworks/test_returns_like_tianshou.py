"""The same steps in Tianshou's buffer and in ours give the same targets."""

import numpy as np
import pytest
import torch
from tianshou.algorithm import Algorithm
from tianshou.data import Batch, VectorReplayBuffer

import stepring as sr

LANES, GAMMA = 3, 0.9


def value(obs):
    return np.sin(obs)


@pytest.fixture(params=range(4))
def buffers(request):
    """Uneven lanes with terminated, truncated and open episodes. Tianshou's have not wrapped."""
    rng, theirs = np.random.default_rng(request.param), VectorReplayBuffer(300 * LANES, LANES)
    number = sr.Field((), "float64")
    ours = sr.create(None, sr.Schema(number, number, number), 300 * LANES, LANES)
    for lane in range(LANES):
        with ours.writer(lane) as writer:
            obs = rng.normal()
            for _ in range(rng.integers(20, 100)):
                next_obs, reward = rng.normal(size=2)
                flags = dict(zip(("terminated", "truncated"), rng.random(2) < 0.1, strict=True))
                writer.add(dict(obs=obs, action=0, reward=reward, next_obs=next_obs, **flags))
                row = Batch(obs=obs, act=0, rew=reward, obs_next=next_obs, **flags)
                theirs.add(Batch.stack([row]), buffer_ids=[lane])
                obs = rng.normal() if any(flags.values()) else next_obs
    return ours, theirs


@pytest.mark.parametrize("n_step", [1, 2, 5])
def test_n_step_returns(buffers, n_step):
    ours, theirs = buffers
    rows, slots = theirs.sample(0)

    def target(buffer, slots):
        return torch.from_numpy(value(buffer[slots].obs_next))

    expected = Algorithm.compute_nstep_return(rows, theirs, slots, target, GAMMA, n_step).returns
    batch = ours.sampler(sr.Transitions(n_step, GAMMA), sr.Fifo()).sample(len(ours))
    returns = batch.reward + batch.discount * value(batch.next_obs)
    np.testing.assert_allclose(returns, expected.flatten(), atol=1e-6)


@pytest.mark.parametrize("lam", [0, 0.7, 1])
def test_gae(buffers, lam):
    ours, theirs = buffers
    (rows, slots), steps = theirs.sample(0), ours.read()
    returns, advantages = Algorithm.compute_episodic_return(
        rows, theirs, slots, value(rows.obs_next), value(rows.obs), GAMMA, lam
    )
    found = sr.gae(steps, value(steps.obs), value(steps.next_obs), gamma=GAMMA, lam=lam)
    np.testing.assert_allclose(found, [advantages, returns], atol=1e-12)


def test_discounted_returns(buffers):
    ours, theirs = buffers
    rows, slots = theirs.sample(0)
    expected, _ = Algorithm.compute_episodic_return(rows, theirs, slots, gamma=GAMMA, gae_lambda=1)
    np.testing.assert_allclose(
        sr.discounted_returns(ours.read(), gamma=GAMMA), expected, atol=1e-12
    )


def test_tensors_give_tensors_without_gradients(buffers):
    ours, _ = buffers
    mixed = sr.mix([ours.sampler(sr.Sequences(4), seed=seed) for seed in range(2)])
    batch = next(mixed.batches(6, prefetch=1, device="cpu"))
    values = batch.obs.sin().requires_grad_()
    advantages, _ = sr.gae(batch, values, batch.next_obs.sin(), gamma=GAMMA, lam=0)
    assert not advantages.requires_grad
    expected = batch.reward + GAMMA * ~batch.terminated * batch.next_obs.sin() - values
    torch.testing.assert_close(advantages, expected)
