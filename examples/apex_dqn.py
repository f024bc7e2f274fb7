"""Ape-X DQN on CartPole: collector processes feed a prioritized n-step learner.

    pip install torch gymnasium matplotlib
    python examples/apex_dqn.py runs/apex

Watch it with `stepring top`. Kill a collector, and another takes over its lane. Stop the learner,
however rudely, and the same command goes on from the last snapshot. The learning curve is
written to curve.png in the folder.
"""

import argparse
import contextlib
import copy
import multiprocessing
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import stepring as sr

ENV = "CartPole-v1"
CAPACITY, WARM_UP, BATCH_SIZE = 200_000, 2_000, 128
GAMMA, N_STEP, LEARNING_RATE = 0.99, 3, 1e-3
SAMPLES_PER_STEP = 16
# In updates.
PUBLISH_EVERY, TARGET_EVERY, EVALUATE_EVERY = 20, 50, 500


class Network(nn.Module):
    """Dueling: the value of the state, and the advantage of each action."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
        )
        # The pole's angle stays within 0.2, and values reach 100: bring both nearer to 1.
        self.obs_scale, self.value_scale = torch.tensor([1.0, 1.0, 10.0, 1.0]), 10

    def forward(self, obs):
        value, advantages = self.layers(obs * self.obs_scale).split([1, 2], -1)
        return self.value_scale * value + advantages - advantages.mean(-1, keepdim=True)


@torch.no_grad()
def collect(replay, weights, lane, seed):
    """Play with this lane's rate of exploration, for as long as the learner lives."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)
    env, network, random = gym.make(ENV), Network(), np.random.default_rng(seed)
    epsilon = 0.4 ** (1 + 3 * lane / max(replay.lanes - 1, 1))
    with contextlib.suppress(sr.Closed), replay.writer(lane) as writer:
        obs, _ = env.reset(seed=seed)
        writer.reset(obs)
        values = network(torch.from_numpy(obs)).numpy()
        while True:
            if (state := weights.fetch()) is not None:
                network.load_state_dict(state)
            action = random.integers(2) if random.random() < epsilon else values.argmax()
            obs, reward, terminated, truncated, _ = env.step(action)
            expected, values = values[action], network(torch.from_numpy(obs)).numpy()
            error = reward + GAMMA * values.max() * (not terminated) - expected
            writer.step(action, obs, reward, terminated, truncated, priority=error)
            if terminated or truncated:
                obs, _ = env.reset()
                writer.reset(obs)
                values = network(torch.from_numpy(obs)).numpy()


class Collectors:
    """A process for each lane."""

    def __init__(self, replay, weights, seed):
        self.replay, self.weights = replay, weights
        self.random = np.random.default_rng([seed, replay.steps_written])
        self.processes = [self.start(lane) for lane in range(replay.lanes)]

    def start(self, lane):
        args = (self.replay, self.weights, lane, int(self.random.integers(2**31)))
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=collect, args=args, daemon=True)
        process.start()
        return process

    def replace_dead(self):
        for lane, process in enumerate(self.processes):
            if not process.is_alive():
                print(f"collector {lane} died, starting another", flush=True)
                self.processes[lane] = self.start(lane)

    def close(self):
        # A writer needs no orderly end.
        for process in self.processes:
            process.kill()
            process.join()


class Learner:
    """Double DQN, with a checkpoint of everything but the replay buffer."""

    def __init__(self, path):
        self.path, self.network = path, Network()
        self.optimizer = torch.optim.Adam(self.network.parameters(), LEARNING_RATE, fused=True)
        self.updates, self.curve = 0, []
        if path.exists():
            state = torch.load(path, weights_only=True)
            self.network.load_state_dict(state["network"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.updates, self.curve = state["updates"], state["curve"]
        self.target = copy.deepcopy(self.network)

    def save(self):
        state = {"network": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}
        unfinished = self.path.with_suffix(".tmp")
        torch.save(state | {"updates": self.updates, "curve": self.curve}, unfinished)
        unfinished.replace(self.path)

    def update(self, batch):
        """Take one gradient step, and give the errors."""
        with torch.no_grad():
            best = self.network(batch.next_obs).argmax(1, keepdim=True)
            # The discount is gamma^n, less at an episode's end, and 0 after termination.
            goal = batch.reward + batch.discount * self.target(batch.next_obs).gather(1, best)[:, 0]
        values = self.network(batch.obs).gather(1, batch.action[:, None])[:, 0]
        losses = nn.functional.smooth_l1_loss(values, goal, reduction="none")
        self.optimizer.zero_grad()
        (batch.weight * losses).mean().backward()
        self.optimizer.step()
        self.updates += 1
        if self.updates % TARGET_EVERY == 0:
            self.target.load_state_dict(self.network.state_dict())
        return goal - values.detach()

    @torch.no_grad()
    def evaluate(self, episodes=100):
        """The mean return of the greedy policy."""
        envs = gym.make_vec(ENV, episodes)
        obs, _ = envs.reset(seed=self.updates)
        total, playing = 0.0, np.ones(episodes, bool)
        while playing.any():
            actions = self.network(torch.from_numpy(obs)).argmax(1).numpy()
            obs, rewards, terminated, truncated, _ = envs.step(actions)
            total += float(rewards[playing].sum())
            playing &= ~(terminated | truncated)
        return total / episodes


def train(learner, replay, options):
    weights = sr.Weights(None, learner.network.state_dict())
    sampler = replay.sampler(
        sr.Transitions(n_step=N_STEP, gamma=GAMMA),
        sr.Prioritized(alpha=0.6, beta=0.4),
        rate_limit=sr.RateLimit(SAMPLES_PER_STEP, tolerance=50 * BATCH_SIZE),
    )
    began = time.monotonic() - (learner.curve[-1][0] if learner.curve else 0)
    warm = replay.steps_written + WARM_UP
    collectors = Collectors(replay, weights, options.seed)
    try:
        while learner.updates < options.updates:
            try:
                replay.wait_for(warm, timeout=1)
                batch = sampler.sample(BATCH_SIZE, timeout=1)
            except sr.Timeout:
                collectors.replace_dead()
                continue
            sampler.update_priorities(batch.id, learner.update(batch.to_torch()))
            if learner.updates % PUBLISH_EVERY == 0:
                weights.publish(learner.network.state_dict())
                collectors.replace_dead()
            if learner.updates % EVALUATE_EVERY == 0:
                seconds, score = time.monotonic() - began, learner.evaluate()
                learner.curve.append((seconds, score, replay.stats()["mean_return"] or 0.0))
                learner.save()
                progress = f"{learner.updates} updates, {replay.steps_written} steps"
                print(f"{seconds:.0f} s: {progress}, return {score:.0f}", flush=True)
                if score >= options.goal:
                    print("solved", flush=True)
                    return
    finally:
        collectors.close()


def plot(curve, goal, path):
    seconds, greedy, exploring = zip(*curve, strict=True)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(seconds, greedy, marker=".", label="greedy policy, 100 episodes")
    axes.plot(seconds, exploring, label="collectors, recent episodes")
    axes.axhline(goal, color="grey", linestyle=":", label="solved")
    axes.set(title=f"Ape-X DQN on {ENV}", xlabel="seconds", ylabel="mean return")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the snapshots, the weights and the curve")
    parser.add_argument("--name", default="apex", help="of the replay buffer")
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--goal", type=float, default=475, help="stop at this mean return")
    parser.add_argument("--updates", type=int, default=100_000, help="stop after so many in all")
    parser.add_argument("--snapshot-every", type=float, default=10, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    options.folder.mkdir(parents=True, exist_ok=True)
    learner, snapshots = Learner(options.folder / "learner.pt"), options.folder / "replay"
    schema = sr.Schema.from_env(gym.make(ENV))
    replay = sr.create(
        options.name, schema, CAPACITY, options.collectors, owned=True, restore=snapshots
    )
    print(f"starting with {learner.updates} updates and {len(replay)} steps", flush=True)
    try:
        with sr.Snapshotter(replay, snapshots, every_seconds=options.snapshot_every):
            train(learner, replay, options)
    except KeyboardInterrupt:
        print("interrupted: the same command resumes", flush=True)
    if learner.curve:
        plot(learner.curve, options.goal, options.folder / "curve.png")


if __name__ == "__main__":
    main()
