"""The data that every buffer is filled with, and the checks of our answers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

EPISODE, BLOCK, STACK, ENVS = 1000, 2000, 4, 16
ALPHA, BETA, GAMMA, N_STEP = 0.6, 0.4, 0.99, 3
SEQUENCES, LENGTH = 32, 64


@dataclass(frozen=True)
class Workload:
    obs_shape: tuple[int, ...]
    action_size: int
    capacity: int
    batch: int

    @property
    def is_atari(self) -> bool:
        return len(self.obs_shape) == 2

    @cached_property
    def block(self) -> dict[str, np.ndarray]:
        """Two episodes, which are repeated to fill a buffer. An action tells its step's number."""
        rng, number = np.random.default_rng(0), np.arange(BLOCK)
        shape = (BLOCK // EPISODE, EPISODE + 1, *self.obs_shape)
        if self.is_atari:
            frames, action = rng.integers(256, size=shape, dtype=np.uint8), number
        else:
            frames = rng.standard_normal(shape, np.float32)
            action = rng.standard_normal((BLOCK, self.action_size), np.float32)
            action[:, 0] = number
        return {
            "obs": frames[:, :-1].reshape(BLOCK, *self.obs_shape),
            "action": action,
            "reward": rng.standard_normal(BLOCK, np.float32),
            "next_obs": frames[:, 1:].reshape(BLOCK, *self.obs_shape),
            "terminated": number % EPISODE == EPISODE - 1,
            "truncated": np.zeros(BLOCK, bool),
        }

    @cached_property
    def stored(self) -> dict[str, np.ndarray]:
        """The block as a buffer of single frames keeps it: for Atari, without `next_obs`."""
        return {k: v for k, v in self.block.items() if not (self.is_atari and k == "next_obs")}

    def steps(self, numbers: int | np.ndarray) -> dict[str, np.ndarray]:
        """Whole transitions, for Atari with stacks."""
        steps = {key: column[numbers] for key, column in self.block.items()}
        if self.is_atari:
            newest = np.asarray(numbers)[..., None]
            back = np.minimum(np.arange(STACK)[::-1], newest % EPISODE)
            steps["obs"] = self.block["obs"][newest - back]
            parts = steps["obs"][..., 1:, :, :], self.block["next_obs"][newest]
            steps["next_obs"] = np.concatenate(parts, axis=-3)
        return steps

    def check(self, batch, n_step: int = 1) -> None:
        """Assert that a batch has just what was written."""
        numbers = (batch.action if self.is_atari else batch.action[..., 0]).astype(int)
        expected = self.steps(numbers)
        if n_step > 1:
            reach = np.minimum(n_step, EPISODE - numbers % EPISODE)
            last = self.steps(numbers + reach - 1)
            expected |= {key: last[key] for key in ("next_obs", "terminated")}
            ahead = np.arange(n_step)
            rewards = self.block["reward"][(numbers[:, None] + ahead) % BLOCK]
            returns = (rewards * (ahead < reach[:, None])) @ GAMMA**ahead
            np.testing.assert_allclose(batch.reward, returns, rtol=1e-6)
            np.testing.assert_allclose(batch.discount, GAMMA**reach * ~last["terminated"], 1e-6)
            del expected["reward"]
        if numbers.ndim == 2:
            assert (np.diff(numbers) == 1).all()
        for key, column in expected.items():
            assert np.array_equal(batch[key], column), key


WORKLOADS = {
    "mujoco": Workload((17,), 6, 1_000_000, 256),
    "humanoid": Workload((376,), 17, 500_000, 256),
    "atari": Workload((84, 84), 1, 100_000, 32),
}


def fill(column: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Repeat `block` through `column`, whose length is a multiple of the block's."""
    column.reshape(-1, block.size)[:] = block.ravel()
    return column


def priorities(count: int) -> np.ndarray:
    return np.random.default_rng(1).uniform(0.01, 1, count).astype(np.float32)
