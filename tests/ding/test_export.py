"""DI-engine's data set reads what we export."""

import numpy as np
import torch
from ding.utils.data import HDF5Dataset, default_collate
from easydict import EasyDict

import stepring as sr


def test_hdf5_dataset_gives_batches_in_di_engines_shapes(tmp_path):
    obs = np.arange(14, dtype="f4").reshape(7, 2)
    steps = {
        "obs": obs[:-1],
        "action": np.arange(6),
        "reward": np.arange(6) / 2,
        "next_obs": obs[1:],
        "terminated": np.arange(6) == 2,
        "truncated": np.arange(6) == 5,
        "info": {"lives": np.arange(6)},
    }
    buffer = sr.create(None, sr.Schema.from_example(sr.Batch(steps)[0].to_dict()), 20)
    buffer.writer().extend(steps)
    buffer.export(tmp_path / "demos.hdf5", "ding")

    policy = {"collect": {"data_path": str(tmp_path / "demos.hdf5")}}
    dataset = HDF5Dataset(EasyDict({"env": {}, "policy": policy}))
    batch = default_collate([dataset[row] for row in range(len(dataset))])
    for key in ("obs", "action", "reward", "next_obs"):
        np.testing.assert_array_equal(batch[key], steps[key], err_msg=key)
    np.testing.assert_array_equal(batch["done"], [0, 0, 1, 0, 0, 1])
    np.testing.assert_array_equal(batch["info.lives"], range(6))
    assert batch["reward"].dtype == torch.float32
