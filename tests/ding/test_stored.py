"""What the first release's DI-engine adapter stored opens whole, in every release.

Running this file under that release wrote the files. They must never change.
"""

import pickle
from pathlib import Path

import pytest
import torch
import treetensor.torch as ttorch
from ding.data.buffer.middleware import PriorityExperienceReplay

from stepring.ding import Buffer

STORED = Path(__file__).parent.parent / "stored" / "v1" / "ding"


def plain(number):
    return {"obs": {"x": torch.full((2,), number / 2)}, "done": torch.tensor(number == 2)}


def tree(number):
    return ttorch.as_tensor(plain(number))


def make_files():
    for data in (plain, tree):
        buffer = Buffer(8)
        for number in range(5):
            buffer.push(data(number), {"env": number % 2, "priority": number + 1.0})
        buffer.save_data(str(STORED / f"{data.__name__}.hkl"))
    unused = Buffer(8, sliced=True, seed=1)
    unused.use(PriorityExperienceReplay(unused, IS_weight_power_factor=0.25))
    (STORED / "unused.pkl").write_bytes(pickle.dumps(unused))


@pytest.mark.parametrize("data", [plain, tree])
def test_saved_data_opens_whole_and_takes_more_records(data):
    buffer = Buffer(8)
    buffer.load_data(str(STORED / f"{data.__name__}.hkl"))
    assert buffer.buffer.read().priority.tolist() == pytest.approx(range(1, 6), abs=1e-4)
    buffer.push(data(5), {"env": 1})
    assert len(buffer) == 6
    for number, record in enumerate(buffer):
        assert type(record.data) is type(data(number))
        assert ttorch.equal(ttorch.as_tensor(record.data), tree(number))
        assert record.meta == {"env": number % 2}


def test_a_pickle_keeps_its_settings():
    buffer = pickle.loads((STORED / "unused.pkl").read_bytes())
    for number in range(9):
        buffer.push(plain(number), {"priority": 1.0 if number < 8 else 16 ** (1 / 0.6)})
    assert (len(buffer), buffer.sliced) == (8, True)
    assert min(it.meta["priority_IS"] for it in buffer.sample(50)) == pytest.approx(0.5, 1e-4)


if __name__ == "__main__":
    make_files()
