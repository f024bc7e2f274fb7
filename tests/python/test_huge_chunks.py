"""A compressed chunk is decompressed whole, however few of its rows are in use."""

import subprocess
import sys
import zlib

import h5py
import numpy as np

LOAD = """
import resource, sys
import stepring as sr

resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
try:
    sr.load(sys.argv[1])
except sr.NoSpace as error:
    print(error)
"""


def test_a_chunk_larger_than_the_memory_is_an_error(tmp_path):
    path = tmp_path / "steps.h5"
    with h5py.File(path, "w") as file:
        file.update(actions=np.zeros(4), rewards=np.zeros(4), terminals=np.ones(4, bool))
        options = {"maxshape": (None, 3), "chunks": (1 << 28, 3), "compression": "gzip"}
        obs = file.create_dataset("observations", (4, 3), "float32", **options)
        obs.id.write_direct_chunk((0, 0), zlib.compress(bytes(48)))
    run = subprocess.run([sys.executable, "-c", LOAD, path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "cannot allocate 3221225472 bytes" in run.stdout
