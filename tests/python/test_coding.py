"""The NumPy decoder of docs/coding.md reads real snapshots."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import stepring as sr

PAGE = Path(__file__).parents[2] / "docs" / "coding.md"


def film(rng, n, steps):
    """Frames that change in each of the ways that some coding is for."""
    frame = np.zeros(n, np.uint8)
    for way in rng.integers(12, size=steps):
        start, end = np.sort(rng.integers(n + 1, size=2))
        noise, frame = rng.integers(256, size=n, dtype=np.uint8), frame.copy()
        match way:
            case 0:
                frame = noise
            case 1:
                frame[:] = noise[0]
            case 2:
                frame = np.resize(noise[:7], n)
            case 3:
                frame ^= np.resize(noise[:5], n)
            case 4:
                frame[start:end] ^= noise[0]
            case 5:
                frame[start:end:6] = noise[start:end:6]
            case _:
                frame[start - 1] = noise[0]
        yield frame


@pytest.mark.parametrize("n", [1001, 4096])
def test_the_decoder_of_the_page_reads_every_coding(n, tmp_path):
    page = {}
    exec(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], page)
    written = np.array(list(film(np.random.default_rng(0), n, 3000)))
    fields = {"x": sr.Field((n,), "uint8", compression="lossless"), "at": sr.Field((), "int64")}
    # The lanes wrap, so that their first rows refer to keyframes that are no longer among the rows.
    buffer = sr.create(None, sr.Schema.table(fields), 2400, 4)
    for part, rows in enumerate(np.split(np.arange(len(written)), 8)):
        with buffer.writer(part % 4) as writer:
            writer.extend({"x": written[rows], "at": rows})
    buffer.save(tmp_path / "coded.h5")
    with h5py.File(tmp_path / "coded.h5") as file:
        assert set(file["x/codings"][:]) >= {1, 3, 4, 5, 6, 7, 8}
        assert file["x/keyframes/codings"][:].any()
        assert np.array_equal(list(page["frames"](file, "x", n)), written[file["at"][:]])
