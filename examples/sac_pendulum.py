"""Soft actor-critic on Pendulum, as a job that may be stopped at any moment.

    pip install torch gymnasium
    python examples/sac_pendulum.py runs/sac

Two collector processes feed a learner. After SIGTERM or Ctrl-C the same command goes on from the
very update that it had reached, and after SIGKILL from the last checkpoint, on any machine that
sees the folder. Neither leaves a process or a buffer behind.
"""

import argparse
import contextlib
import copy
import multiprocessing
import os
import signal
from pathlib import Path

import gymnasium as gym
import torch
from torch import nn

import stepring as sr
from stepring.gymnasium import Record

ENV, LANES, CAPACITY, WARM_UP = "Pendulum-v1", 2, 100_000, 1_000
BATCH_SIZE, GAMMA, TAU, LEARNING_RATE, WIDTH = 128, 0.98, 0.01, 1e-3, 64
MAX_TORQUE, TARGET_ENTROPY = 2.0, -1.0
PUBLISH_EVERY = 20


def layers(inputs, outputs):
    hidden = nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Actor(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers(3, 2)

    def forward(self, obs):
        """A torque from a squashed Gaussian, and its log density before the scaling."""
        mean, log_std = self.layers(obs).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp(), validate_args=False)
        action = (raw := normal.rsample()).tanh()
        log_density = normal.log_prob(raw) - torch.log(1 - action**2 + 1e-6)
        return MAX_TORQUE * action, log_density.sum(-1)


class Critics(nn.Module):
    def __init__(self):
        super().__init__()
        self.twins = nn.ModuleList([layers(4, 1), layers(4, 1)])

    def forward(self, obs, action):
        return torch.cat([twin(torch.cat([obs, action], -1)) for twin in self.twins], -1)


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critics = Actor(), Critics()
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.policy_parameters = [*self.actor.parameters(), self.log_alpha]
        trained = [*self.policy_parameters, *self.critics.parameters()]
        self.optimizer = torch.optim.Adam(trained, LEARNING_RATE, fused=True)
        self.updates = 0

    def update(self, batch):
        alpha = self.log_alpha.exp().detach()
        with torch.no_grad():
            action, log_density = self.actor(batch.next_obs)
            value = self.targets(batch.next_obs, action).amin(-1) - alpha * log_density
            goal = batch.reward + batch.discount * value
        self.optimizer.zero_grad()
        (self.critics(batch.obs, batch.action) - goal[:, None]).square().mean().backward()
        action, log_density = self.actor(batch.obs)
        actor_loss = alpha * log_density - self.critics(batch.obs, action).amin(-1)
        alpha_loss = -self.log_alpha * (log_density.detach() + TARGET_ENTROPY)
        (actor_loss + alpha_loss).mean().backward(inputs=self.policy_parameters)
        self.optimizer.step()
        for target, critic in zip(
            self.targets.parameters(), self.critics.parameters(), strict=True
        ):
            target.lerp_(critic.detach(), TAU)
        self.updates += 1

    def save(self, path):
        """Write the file whole, and onto the disk, before a snapshot names it."""
        state = {"model": self.state_dict(), "optimizer": self.optimizer.state_dict()}
        with open(path.with_name("learner.tmp"), "wb") as file:
            torch.save(state | {"updates": self.updates, "random": torch.get_rng_state()}, file)
            file.flush()
            os.fsync(file)
        os.replace(file.name, path)

    def load(self, path):
        state = torch.load(path, weights_only=True)
        self.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.updates = state["updates"]
        torch.set_rng_state(state["random"])


@torch.no_grad()
def collect(replay, weights):
    """Play until the learner is gone, however it went."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.seed()
    actor = Actor()
    with contextlib.suppress(sr.Closed), Record(gym.make(ENV), replay) as env:
        obs, _ = env.reset()
        while True:
            if (state := weights.fetch()) is not None:
                actor.load_state_dict(state)
            obs, _, terminated, truncated, _ = env.step(actor(torch.from_numpy(obs))[0].numpy())
            if terminated or truncated:
                obs, _ = env.reset()


def train(replay, options):
    learner, folder = Learner(), options.folder
    limit = sr.RateLimit(BATCH_SIZE, tolerance=20 * BATCH_SIZE)
    sampler = replay.sampler(sr.Transitions(gamma=GAMMA), seed=options.seed, rate_limit=limit)
    if saved := replay.metadata:
        learner.load(folder / saved["learner"])
        sampler.load_state_dict(saved["sampler"])
    print(f"starting with {learner.updates} updates and {replay.steps_written} steps", flush=True)

    def checkpoint():
        # The snapshot that names this file commits both, so a kill in between changes nothing.
        name = f"learner-{learner.updates}.pt"
        learner.save(folder / name)
        return {"update": learner.updates, "learner": name, "sampler": sampler.state_dict()}

    weights = sr.Weights(None, learner.actor.state_dict(), version=learner.updates)
    for _ in range(options.collectors):
        multiprocessing.get_context("fork").Process(target=collect, args=[replay, weights]).start()

    with sr.Snapshotter(replay, folder / "replay", keep=1, metadata=checkpoint) as snapshotter:
        # The rate limit holds only once a collector writes, and restored steps do not show that.
        wanted = max(WARM_UP, replay.steps_written + min(options.collectors, 1))
        replay.wait_for(wanted, timeout=600)
        while learner.updates < options.updates:
            # The timeout lets SIGTERM through even if the collectors are stuck.
            with snapshotter.uninterrupted(), contextlib.suppress(sr.Timeout):
                learner.update(sampler.sample(BATCH_SIZE, timeout=1).to_torch())
            if learner.updates % PUBLISH_EVERY == 0:
                weights.publish(learner.actor.state_dict(), learner.updates)
            if learner.updates % options.save_every == 0:
                snapshotter.save_now()
                for path in folder.glob("learner-*.pt"):
                    if path.name != f"learner-{learner.updates}.pt":
                        path.unlink()
                mean_return = replay.stats()["mean_return"]
                print(f"{learner.updates} updates, mean return {mean_return:.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the checkpoint")
    parser.add_argument("--name", default="sac", help="of the replay buffer")
    parser.add_argument("--updates", type=int, default=10_000, help="stop after so many in all")
    parser.add_argument("--save-every", type=int, default=1_000, metavar="UPDATES")
    parser.add_argument(
        "--collectors",
        type=int,
        default=LANES,
        choices=range(LANES + 1),
        help="with 0, a resumed run learns from the steps that it has",
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    # Ctrl-C then waits for the end of an update too.
    signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    schema, snapshots = sr.Schema.from_env(gym.make(ENV)), options.folder / "replay"
    with sr.create(options.name, schema, CAPACITY, LANES, owned=True, restore=snapshots) as replay:
        train(replay, options)


if __name__ == "__main__":
    main()
