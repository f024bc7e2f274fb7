"""Files of format version 1 open whole, in every release.

Running this file writes them afresh. Once a version is released, its files must never change.
"""

import gzip
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import stepring as sr
from notation import assert_same, flat
from stamping import reboot

STORED = Path(__file__).parent.parent / "stored" / "v1"


def make_files():
    obs = {"frame": sr.Field((2,), "uint8", stack=3), "speed": sr.Field((), "float16")}
    extras = {"latent": sr.Field((2,), "float64", mutable=True), "note": sr.Field((), "S4")}
    schema = sr.Schema(obs, sr.Field((), "int64"), extras=extras)
    shutil.rmtree(STORED, ignore_errors=True)
    # Only a file on a disk can be flushed.
    with tempfile.TemporaryDirectory(dir=STORED.parent.parent) as folder:
        ring, seen = Path(folder, "ring"), {}
        buffer = sr.create(ring, schema, 24, lanes=2)
        writers = [buffer.writer(), buffer.writer()]
        for t in range(24):
            row = {"action": t, "reward": t / 2, "latent": [t, -t], "note": b"t%d" % t}
            row |= {"terminated": t == 6, "truncated": t == 17}
            for key, at in (("obs", t), ("next_obs", t + 1)):
                row[key] = {"frame": [at, 2 * at], "speed": at / 4}
            for writer in writers[: 1 if t > 4 else 2]:
                id_ = writer.add(row, priority=t + 1)
                seen[writer.lane, t] = buffer.get([id_])
            if t % 8 == 7:
                sr.Recorder(buffer, STORED / "recording").close()
        buffer.update([id_], {"latent": [[0.5, 0.25]]})
        buffer.flush()
        buffer.save(STORED / "snapshot.h5")
        buffer.save(STORED / "compressed.h5", compression="gzip")
        np.savez_compressed(STORED / "held.npz", **flat(buffer.read()))
        recorded = sr.Batch.cat([seen[key] for key in sorted(seen)])
        np.savez_compressed(STORED / "recorded.npz", **flat(recorded))
        reboot(ring)
        (STORED / "buffer.gz").write_bytes(gzip.compress(ring.read_bytes(), mtime=0))


def expected(name):
    with np.load(STORED / name) as arrays:
        return dict(arrays)


def assert_is_the_buffer(buffer):
    assert_same(buffer.read(), expected("held.npz"))
    stats = buffer.stats()
    assert (buffer.capacity, buffer.lanes, buffer.schema.obs["frame"].stack) == (24, 2, 3)
    assert (stats["steps_written"], stats["episodes"], stats["mean_length"]) == (29, 2, 9)


@pytest.mark.parametrize("name", ["snapshot.h5", "compressed.h5"])
def test_a_snapshot_opens_whole(name):
    assert_is_the_buffer(sr.load(STORED / name))


def test_a_recording_opens_whole():
    assert_same(sr.load(STORED / "recording").read(), expected("recorded.npz"))


def test_a_file_backed_buffer_opens_whole(tmp_path):
    (tmp_path / "ring").write_bytes(gzip.decompress((STORED / "buffer.gz").read_bytes()))
    assert_is_the_buffer(sr.attach(tmp_path / "ring"))


if __name__ == "__main__":
    make_files()
