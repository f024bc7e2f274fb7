"""Steps with a field of each kind that lies in the heap, for the tests of files."""

import numpy as np

import stepring as sr


def schema(screen="lossless", camera="jpeg", join_axis=None, pad="repeat", text=40):
    obs = {
        "screen": sr.Field(
            (1, 24, 24), "uint8", stack=3, pad=pad, compression=screen, join_axis=join_axis
        ),
        "camera": sr.Field((32, 32, 3), "uint8", stack=2, pad=pad, compression=camera),
        "mission": sr.Field((), "str", max_length=text),
    }
    extras = {
        "points": sr.Field((None, 2), "float16", max_length=30),
        "depth": sr.Field((64,), "float32", compression=screen),
        "value": sr.Field((), "float32", mutable=True),
    }
    return sr.Schema(obs, sr.Field((None,), "int32", max_length=20), extras=extras)


def observation(t):
    """A dot that moves over a fixed screen, and a camera image that JPEG changes a little."""
    screen = np.random.default_rng(t // 50).integers(0, 256, (1, 24, 24), dtype="uint8")
    screen[0, t % 24, t // 24 % 24] ^= 255
    y, x = np.mgrid[:32, :32]
    camera = np.stack([128 + 100 * np.sin((x + t) / 5), 7 * y, (x * y + t) % 200], -1)
    return {"screen": screen, "camera": camera.astype("uint8"), "mission": "gehe → " * (t % 4)}


def collect(buffer, steps, first=0, length=17):
    """Writes so many steps into each lane. The last episode stays open."""
    writers = [buffer.writer() for _ in range(buffer.lanes)]
    for t in range(first, first + steps):
        for lane, writer in enumerate(writers):
            now = t + 1000 * lane
            if (t - first) % length == 0:
                writer.reset(observation(now + 500))
            extras = {
                "points": np.full((now % 7, 2), now % 100, "float16"),
                "depth": np.where(np.arange(64) == now % 64, now, np.arange(64) / 7).astype("f"),
                "value": now,
            }
            ends = (t - first) % length == length - 1
            action = np.arange(now % 11, dtype="int32") + now
            writer.step(action, observation(now), now, ends, False, extras=extras)
    for writer in writers:
        writer.close()
    return buffer


def arrays(buffer, ignore=(), order=None):
    """All that a buffer holds, as arrays of one shape. `order` names a key to sort the steps by."""
    batch, found = buffer.read(), {}
    if order is not None:
        batch = batch[np.argsort(batch[order])]

    def add(key, value):
        if isinstance(value, sr.Ragged):
            found[f"{key}.values"], found[f"{key}.offsets"] = value.values, value.offsets
        elif isinstance(value, np.ndarray):
            found[key] = value.astype(str) if value.dtype == object else value
        else:
            for name, inner in value.items():
                add(f"{key}.{name}", inner)

    for key, value in batch.items():
        if key not in ignore:
            add(key, value)
    return found
