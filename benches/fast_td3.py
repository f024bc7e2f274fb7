"""A training run like FastTD3's, on stepring and on TorchRL's buffer, with the share of each.

    python benches/fast_td3.py [--iterations 150] [--hidden 64]

An iteration steps 1,024 envs and learns from 32,768 transitions, on one CPU core. The envs are
tensors: 12 joints, each to be steered to a goal. The two runs take turns, an iteration each.
"""

import argparse
import copy
import time
from collections import Counter
from contextlib import contextmanager

import torch
from tensordict import TensorDict
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer

import stepring as sr

ENVS, BATCH, CAPACITY = 1024, 32_768, 1024 * 1024
JOINTS, OBS, EPISODE = 12, 48, 25
GAMMA, NOISE, POLYAK = 0.9, 0.2, 0.1


class Joints:
    def reset(self):
        self.steps, self.goal = 0, torch.rand(ENVS, JOINTS) * 2 - 1
        self.position = self.speed = torch.zeros(ENVS, JOINTS)
        return self.observe()

    def observe(self):
        return torch.cat([self.position, self.speed, self.goal, self.goal - self.position], 1)

    def step(self, action):
        self.steps, self.speed = self.steps + 1, 0.3 * self.speed + 0.3 * action
        self.position = self.position + self.speed
        reward = -(self.goal - self.position).abs().mean(1)
        truncated = torch.full((ENVS,), self.steps == EPISODE)
        return self.observe(), reward, torch.zeros_like(truncated), truncated


class Stepring:
    def __init__(self):
        schema = sr.Schema(sr.Field(OBS, "float32"), sr.Field(JOINTS, "float32"))
        buffer = sr.create(None, schema, CAPACITY, lanes=ENVS)
        self.writer = buffer.vector_writer(ENVS, autoreset="disabled")
        self.sampler, self.reset = buffer.sampler(seed=0), self.writer.reset

    def add(self, obs, *step):
        self.writer.step(*step)

    def sample(self):
        return self.sampler.sample(BATCH).to_torch()


class Torchrl:
    KEYS = "obs", "action", "next_obs", "reward", "terminated", "truncated"

    def __init__(self):
        storage = LazyTensorStorage(CAPACITY, compilable=True)
        self.buffer = ReplayBuffer(storage=storage, compilable=True)

    def reset(self, obs):
        pass

    def add(self, *values):
        self.buffer.extend(TensorDict(dict(zip(self.KEYS, values, strict=True)), [ENVS]))

    def sample(self):
        return self.buffer.sample(BATCH)


def network(inputs, hidden, outputs, *last):
    layers = nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(hidden, outputs), *last)


def noisy(action):
    return (action + NOISE * torch.randn_like(action)).clamp(-1, 1)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


class Run:
    def __init__(self, buffer, hidden):
        torch.manual_seed(0)
        self.buffer, self.envs, self.seconds, self.rewards = buffer, Joints(), Counter(), []
        self.actor = network(OBS, hidden, JOINTS, nn.Tanh())
        self.critics = nn.ModuleList(network(OBS + JOINTS, hidden, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.optimizers = [
            torch.optim.Adam(it.parameters(), 5e-3) for it in (self.critics, self.actor)
        ]
        self.reset()
        # The run is timed with a full buffer, as most of a long one would be.
        for _ in range(CAPACITY // ENVS):
            self.collect(torch.rand(ENVS, JOINTS) * 2 - 1)
        self.seconds.clear()
        self.random_reward = sum(self.rewards) / len(self.rewards)

    @contextmanager
    def timing(self, part):
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started

    def reset(self):
        self.obs = self.envs.reset()
        with self.timing("writing"):
            self.buffer.reset(self.obs)

    def collect(self, action):
        step = self.envs.step(action)
        with self.timing("writing"):
            self.buffer.add(self.obs, action, *step)
        self.obs, reward, _, truncated = step
        self.rewards.append(reward.mean().item())
        if truncated.all():
            self.reset()

    def iterate(self, trains_actor):
        with torch.no_grad():
            self.collect(noisy(self.actor(self.obs)))
        with self.timing("drawing"):
            batch = self.buffer.sample()
        obs, next_obs = batch["obs"], batch["next_obs"]
        with torch.no_grad():
            later = torch.cat([next_obs, noisy(self.actor(next_obs))], 1)
            value = torch.minimum(*(target(later)[:, 0] for target in self.targets))
            wanted = batch["reward"] + GAMMA * ~batch["terminated"] * value
            for target, own in zip(
                self.targets.parameters(), self.critics.parameters(), strict=True
            ):
                target.lerp_(own, POLYAK)
        taken = torch.cat([obs, batch["action"]], 1)
        errors = (critic(taken)[:, 0] - wanted for critic in self.critics)
        descend(self.optimizers[0], sum(error.square().mean() for error in errors))
        if trains_actor:
            descend(
                self.optimizers[1], -self.critics[0](torch.cat([obs, self.actor(obs)], 1)).mean()
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--iterations", type=int, default=150)
    parser.add_argument("--hidden", type=int, default=64, help="units in each of two layers")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    buffers = {"stepring": Stepring, "TorchRL": Torchrl}
    runs = {name: Run(buffer(), arguments.hidden) for name, buffer in buffers.items()}
    for iteration in range(arguments.iterations):
        for run in runs.values():
            with run.timing("all"):
                run.iterate(trains_actor=iteration % 2 == 1)
    print(
        "| buffer | the run | writing | drawing | the buffer's share | reward, random to trained |"
    )
    print("|---" * 6 + "|")
    for name, run in runs.items():
        whole, writing, drawing = (run.seconds[part] for part in ("all", "writing", "drawing"))
        rewards = f"{run.random_reward:.2f} to {sum(run.rewards[-EPISODE:]) / EPISODE:.2f}"
        times = f"{whole:.1f} s | {writing:.3f} s | {drawing:.2f} s"
        print(f"| {name} | {times} | {(writing + drawing) / whole:.1%} | {rewards} |")


if __name__ == "__main__":
    main()
