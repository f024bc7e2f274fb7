"""A scripted expert carries a ball to a pad, and its episodes are saved as a LeRobot data set. A
policy then learns from the videos alone to predict chunks of actions, and is compared with one
that acts at random. It needs torch, pyarrow and av.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stepring as sr

CAMERA, SEEN, SPEED, REACH, TIME_LIMIT = 64, 32, 0.05, 0.08, 60
# The policy sees two frames, predicts eight actions, and carries out four before it looks again.
OBSERVED, PREDICTED, CARRIED_OUT = [-1, 0], 8, 4
BATCH = 64


class Carry:
    """The red hand picks up the green ball by touching it, and must bring it to the blue pad."""

    def __init__(self, random):
        self.hand, self.ball, self.pad = random.uniform(0.1, 0.9, (3, 2))
        self.holds = self.is_solved = False

    def frame(self):
        pixels = (np.indices((CAMERA, CAMERA)) + 0.5) / CAMERA
        places = np.array([self.hand, self.ball, self.pad])[..., None, None]
        discs = (0.07 - np.linalg.norm(pixels - places, axis=1)) * CAMERA
        return np.moveaxis(30 + 200 * discs.clip(0, 1), 0, -1).astype(np.uint8)

    def step(self, action):
        self.hand = (self.hand + SPEED * action.clip(-1, 1)).clip(0.05, 0.95)
        self.holds |= np.linalg.norm(self.hand - self.ball) < REACH
        if self.holds:
            self.ball = self.hand
            self.is_solved |= np.linalg.norm(self.ball - self.pad) < REACH

    def expert(self):
        way = ((self.pad if self.holds else self.ball) - self.hand) / SPEED
        return way / max(1, np.linalg.norm(way))


def record(folder, episodes, random):
    camera = {"images": {"top": sr.Field((CAMERA, CAMERA, 3), "uint8")}}
    task = {"task": sr.Field((), "str")}
    schema = sr.Schema(camera, sr.Field((2,), "float32"), reward=None, extras=task)
    buffer = sr.create(None, schema, episodes * (TIME_LIMIT + 1))
    with buffer.writer() as writer:
        for _ in range(episodes):
            world, frames, actions = Carry(random), [], []
            while not world.is_solved and len(actions) < TIME_LIMIT:
                frames.append(world.frame())
                actions.append(world.expert())
                # A shaky hand shows the way back from small mistakes.
                world.step(actions[-1] + random.normal(0, 0.2, 2))
            steps = {"obs": {"images": {"top": np.array(frames)}}, "action": np.array(actions)}
            tasks = ["Carry the ball to the pad."] * len(actions)
            writer.add_episode(steps | {"task": tasks, "terminated": world.is_solved})
    buffer.export(folder, "lerobot", fps=10, video=True)


class Policy(nn.Module):
    """Finds keypoints in each frame, as visuomotor policies often do, and maps them to actions."""

    def __init__(self, keypoints=8):
        super().__init__()
        self.maps = nn.Sequential(
            nn.Conv2d(3, 16, 4, stride=2, padding=1), nn.ReLU(), nn.Conv2d(16, keypoints, 1)
        )
        axis = torch.linspace(-2, 2, SEEN // 2)
        self.register_buffer("places", torch.cartesian_prod(axis, axis))
        self.head = nn.Sequential(
            nn.Linear(len(OBSERVED) * keypoints * 2, 256),
            nn.ReLU(),
            nn.Linear(256, 256),
            nn.ReLU(),
            nn.Linear(256, PREDICTED * 2),
        )

    def forward(self, frames):
        """From uint8 [n, frames, height, width, 3] to actions [n, PREDICTED, 2]."""
        maps = self.maps(frames.flatten(0, 1).movedim(-1, 1) / 16.0)
        keypoints = maps.flatten(2).softmax(-1) @ self.places
        return self.head(keypoints.reshape(len(frames), -1)).unflatten(1, (PREDICTED, 2))


def error(policy, batch):
    """The mean distance from the expert's actions. Those past an episode's end do not count."""
    distances = (policy(batch.obs.images.top) - batch.action).abs().mean(-1)
    return distances[batch.mask.action].mean()


def train(demos, updates):
    windows = sr.Windows({"obs": OBSERVED, "action": range(PREDICTED)})
    ids = demos.episodes().id
    split = len(ids) - max(1, len(ids) // 10)
    training = demos.sampler(windows, episodes=ids[:split], seed=0, fields=["obs", "action"])
    held_out = demos.sampler(windows, episodes=ids[split:], seed=0).sample(512).to_torch()
    policy = Policy()
    optimizer = torch.optim.AdamW(policy.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=updates)
    for done in range(1, updates + 1):
        loss = error(policy, training.sample(BATCH).to_torch())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if done == 1 or done % max(1, updates // 5) == 0:
            with torch.no_grad():
                errors = f"training {loss:.3f}   held out {error(policy, held_out):.3f}"
            print(f"{done:6} updates   error: {errors}", flush=True)
    return policy


def successes(choose, trials):
    """The share of new tasks that are solved. `choose` makes actions from the last frames."""
    random = np.random.default_rng(1)
    worlds = [Carry(random) for _ in range(trials)]
    frames = [[world.frame()] * len(OBSERVED) for world in worlds]
    for _ in range(TIME_LIMIT // CARRIED_OUT):
        for world, own, actions in zip(worlds, frames, choose(np.array(frames)), strict=True):
            for action in actions[: 0 if world.is_solved else CARRIED_OUT]:
                world.step(action)
                own[:] = [*own[1:], world.frame()]
    return np.mean([world.is_solved for world in worlds])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="by default, a temporary one")
    parser.add_argument("--episodes", type=int, default=300)
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary, "carry")
        record(folder, options.episodes, random)
        demos = sr.load(folder, image_size=(SEEN, SEEN))
    print(f"loaded {len(demos):,} steps in {len(demos.episodes())} episodes", flush=True)
    policy = train(demos, options.updates)

    @torch.no_grad()
    def cloned(frames):
        # This resizes as `load` does.
        images = torch.from_numpy(frames).flatten(0, 1).movedim(-1, 1)
        images = nn.functional.interpolate(images, SEEN, mode="bilinear", antialias=True)
        return policy(images.movedim(1, -1).unflatten(0, frames.shape[:2])).numpy()

    def at_random(frames):
        return random.uniform(-1, 1, (len(frames), PREDICTED, 2))

    for name, choose in [("cloned", cloned), ("random", at_random)]:
        print(f"the {name} policy solves {successes(choose, options.trials):.0%} of new tasks")


if __name__ == "__main__":
    main()
