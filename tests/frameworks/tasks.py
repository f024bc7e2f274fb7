"""Tasks that a small network learns in seconds, and only from steps that are paired rightly."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Corridor(gym.Env):
    """Five right turns in a row pay 1. A wrong one leads back, and time allows only one of them."""

    TURNS = (1, 0, 0, 1, 0)
    observation_space = spaces.Box(0, 1, (6,), np.float32)

    def __init__(self):
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.time = 0
        return np.eye(6, dtype=np.float32)[0], {}

    def step(self, action):
        self.cell = self.cell + 1 if action == self.TURNS[self.cell] else max(self.cell - 1, 0)
        self.time += 1
        won = self.cell == 5
        return np.eye(6, dtype=np.float32)[self.cell], float(won), won, self.time == 7, {}


class Reach(gym.Env):
    """Move to a goal. A step costs the distance before it, so a move pays only in the next one."""

    # Standing still returns about -6.7, and the best policy -0.8.
    GOOD_RETURN = -2.5

    def __init__(self, nested=False):
        self.nested = nested
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        part, both = (spaces.Box(-2, 2, (size,), np.float32) for size in (1, 2))
        self.observation_space = spaces.Dict(place=part, goal=part) if nested else both

    def observe(self):
        both = np.array([self.place, self.goal], np.float32)
        return {"place": both[:1], "goal": both[1:]} if self.nested else both

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.time = self.np_random.uniform(-1, 1, 2), 0
        return self.observe(), {}

    def step(self, action):
        reward = -abs(self.place - self.goal)
        self.place = float(np.clip(self.place + action[0], -2, 2))
        self.time += 1
        return self.observe(), reward, False, self.time == 10, {}
