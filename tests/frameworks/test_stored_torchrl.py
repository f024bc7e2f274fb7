"""What the first release's TorchRL adapter stored opens whole, in every release.

Running this file under that release wrote the files. They must never change.
"""

import pickle
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

from stepring.torchrl import ReplayBuffer

STORED = Path(__file__).parent.parent / "stored" / "v1" / "torchrl"


def episodes():
    """Six steps of each of two envs. The first env's episode ends at its third."""
    obs = torch.tensor([[0.0, 1, 2, 10, 11, 12], [20, 21, 22, 23, 24, 25]])[..., None]
    ended, never = obs == 2, obs < 0
    after = {"observation": obs + 1, "reward": obs / 2}
    after |= {"done": ended, "terminated": ended, "truncated": never}
    step = {"observation": obs, "action": obs[..., 0].long(), "latent": -obs.double()}
    step |= {"done": never, "terminated": never, "truncated": never}
    return TensorDict(step | {"next": after}, [2, 6])


def table():
    return TensorDict({"agents": {"x": torch.arange(24).reshape(12, 2)}}, [12])


def make_files():
    for steps in (episodes, table):
        replay = ReplayBuffer(20, alpha=1.0, beta=1.0)
        replay.update_priority(replay.extend(steps()), torch.arange(1.0, 13.0))
        replay.dumps(STORED / f"{steps.__name__}.h5")
        torch.save(replay.state_dict(), STORED / f"{steps.__name__}.pt")
    unused = ReplayBuffer(20, batch_size=3, alpha=0.5, beta=0.25, seed=1)
    (STORED / "unused.pkl").write_bytes(pickle.dumps(unused))


@pytest.mark.parametrize("steps", [episodes, table])
@pytest.mark.parametrize("suffix", [".h5", ".pt"])
def test_a_checkpoint_opens_whole_and_takes_more_steps(steps, suffix):
    replay, path = ReplayBuffer(24, alpha=1.0, beta=1.0), STORED / (steps.__name__ + suffix)
    if suffix == ".h5":
        replay.loads(path)
    else:
        replay.load_state_dict(torch.load(path, weights_only=True))
    held, expected = replay[:].exclude("index"), steps().reshape(-1)
    torch.testing.assert_close(held.to_dict(), expected.to_dict(), rtol=0, atol=0)
    assert replay.buffer.read().priority.tolist() == pytest.approx(range(1, 13), abs=1e-4)
    replay.extend(steps())
    assert len(replay) == replay.write_count == 24


def test_a_pickle_keeps_its_settings():
    replay = pickle.loads((STORED / "unused.pkl").read_bytes())
    replay.extend(episodes())
    assert (len(replay), len(replay.sample()), replay.sampler.beta) == (12, 3, 0.25)


if __name__ == "__main__":
    make_files()
