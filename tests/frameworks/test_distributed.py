"""Two real ranks of torch.distributed train on one copy of a data set, with only loopback."""

import datetime
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import stepring as sr

torch = pytest.importorskip("torch")
NO_NAMESPACE = 77
# With batches of 4, an even split of the 17 steps to train on would give one rank a batch more.
LENGTHS, HELD_OUT, BATCH = [7, 5, 5], 6, 4


def train(rank, folder):
    distributed = torch.distributed
    distributed.init_process_group(
        "gloo", f"file://{folder}/ranks", datetime.timedelta(seconds=60), 2, rank
    )
    demos = sr.load(f"{folder}/demos.h5", "demos", exist_ok=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for drop_last in (False, True):
        order = sr.Epochs(share=(rank, 2), drop_last=drop_last)
        sampler = demos.sampler(order=order, seed=0, episodes=demos.episodes().id[:-1])
        for _ in range(2):
            own, everyones = [], [None, None]
            for batch in sampler.batches(BATCH, prefetch=2, device="cpu"):
                model(batch.obs).sum().backward()
                own.append(batch.id.tolist())
            distributed.all_gather_object(everyones, own)
            assert list(map(len, everyones)) == [sampler.batches_per_epoch(BATCH)] * 2
            ids = [id for batches in everyones for batch in batches for id in batch]
            assert set(ids) <= set(demos.read().id[: sum(LENGTHS)])
            assert (len(ids), len(set(ids))) == ((16, 16) if drop_last else (18, 17))
    assert sr.list_buffers() == ["demos"]
    distributed.destroy_process_group()


@pytest.mark.timeout(300)
def test_two_ranks_deal_out_each_pass_and_neither_hangs(tmp_path):
    schema = sr.Schema(sr.Field((1,), "float32"), sr.Field((), "int64"), reward=None)
    with sr.create(None, schema, 100) as demos, demos.writer() as writer:
        for steps in [*LENGTHS, HELD_OUT]:
            writer.add_episode({"obs": np.ones((steps + 1, 1)), "action": np.arange(steps)})
        demos.save(tmp_path / "demos.h5")
    loopback = Path(__file__).parents[2] / "scripts/loopback"
    with tempfile.TemporaryDirectory(prefix="test-stepring-", dir="/dev/shm") as shared:
        finished = subprocess.run(
            [sys.executable, loopback, sys.executable, __file__, tmp_path],
            env={**os.environ, "STEPRING_DIR": shared, "GLOO_SOCKET_IFNAME": "lo"},
            timeout=280,
        )
    if finished.returncode == NO_NAMESPACE:
        pytest.skip("this machine does not allow a network namespace")
    assert finished.returncode == 0


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
