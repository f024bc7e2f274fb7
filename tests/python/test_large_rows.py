"""A table of one large row, as for handing weights to generators."""

import numpy as np
import pytest

import stepring as sr

FIXED, VARYING = (
    lambda size: sr.Field((size,), "uint8"),
    lambda size: sr.Field((None,), "uint8", max_length=size),
)


@pytest.mark.parametrize("field", [FIXED, VARYING])
def test_one_row_takes_little_more_than_three_times_its_size(field, shared_dir):
    size = 32_000_000
    with sr.create("weights", sr.Schema.table({"w": field(size)}), 1) as buffer:
        writer, row = buffer.writer(), np.ones(size, "uint8")
        for _ in range(5):
            writer.add({"w": row})
        assert buffer.nbytes <= 3.1 * size
        assert sum(file.stat().st_blocks for file in shared_dir.iterdir()) * 512 <= 3.1 * size


def overwrite(ready, buffer, size):
    writer, rows = buffer.writer(), [np.full(size, value, "uint8") for value in range(5)]
    writer.add({"w": rows[0]})
    ready()
    while True:
        for row in rows:
            writer.add({"w": row})


@pytest.mark.parametrize("processes", ["fork"], indirect=True)
def test_readers_get_whole_rows_beside_a_writer_that_never_rests(processes, tmp_path):
    size = 5_000_000
    buffer = sr.create("weights", sr.Schema.table({"w": FIXED(size)}), 1)
    processes.start_and_wait(overwrite, buffer, size)
    for _ in range(15):
        with buffer.sampler().lease(1) as lease:
            assert np.ptp(lease[0].w) == 0
        assert np.ptp(buffer.sample(1).w) == np.ptp(buffer.read().w) == 0
    buffer.save(tmp_path / "weights.h5")
    assert np.ptp(sr.load(tmp_path / "weights.h5").read().w) == 0
