"""Made the files in `v2`, which must never change: `python tests/stored/make_v2.py FOLDER`."""

import gzip
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import stepring as sr

sys.path.insert(0, str(Path(__file__).parent.parent / "python"))
from robot import arrays, collect, schema


def make(folder: Path, ring: Path) -> None:
    buffer = sr.create(ring, schema(join_axis=0), 24, 2, max_bytes=4_000_000)
    for first in 0, 8:
        with sr.Recorder(buffer, folder / "recording"):
            collect(buffer, 8, first, length=5)
    buffer.save(folder / "snapshot.h5")
    np.savez_compressed(folder / "held.npz", **arrays(buffer))
    np.savez_compressed(folder / "recorded.npz", **arrays(sr.load(folder / "recording")))
    buffer.close()
    with ring.open("rb") as plain, gzip.open(folder / "buffer.gz", "wb") as packed:
        shutil.copyfileobj(plain, packed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        make(Path(sys.argv[1]), Path(scratch) / "ring")
