"""Times this build beside the first release, in alternating turns, with a floor where one is known.

python benches/speed/releases.py [--only extend load]
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import bare
import contenders
from shapes import Shape, check
from timing import Contest, figure
from workloads import ALPHA, BETA, WORKLOADS, priorities

EXTENDED, LOADED = 10_000, 1_000_000


def compared(workload: str, operation: str):
    from ours import Stepring

    return getattr(Stepring(WORKLOADS[workload]), operation)()


def of_grid(width: str, envs: int, operation: str, *arguments):
    """A cell of the grid, and its bare loop."""

    def work(buffer):
        built = buffer(Shape(width, envs))
        call, check = getattr(built, operation)(*arguments)
        return call, lambda result, _kept=built: check and check(result)

    return partial(work, contenders.Stepring), partial(work, bare.Bare)


def step_and_prioritized_draw():
    import stepring as sr

    ours = contenders.Stepring(Shape("48", 4096))
    sampler, errors = ours.buffer.sampler(order=sr.Prioritized(ALPHA, BETA)), priorities(256)
    step, _ = ours.step(False)

    def work():
        step()
        batch = sampler.sample(256)
        sampler.update_priorities(batch.id, errors)
        return batch

    return work, check


def converting(given: str, stored: str, by_numpy: bool):
    """A vector step of 4,096 envs, whose 48 observed numbers have another type than their field."""
    import stepring as sr
    from ours import settled

    schema = sr.Schema(sr.Field(48, stored), sr.Field(12, "float32"))
    buffer = settled(sr.create(None, schema, 1_000_000, 4096))
    writer = buffer.vector_writer(4096, autoreset="next_step")
    obs, action, reward, next_obs, *flags = Shape("48", 4096).rows(4096).values()
    writer.reset(obs)
    next_obs = next_obs.astype(given)

    def work():
        value = next_obs.astype(stored) if by_numpy else next_obs
        return writer.step(action, value, reward, *flags)

    return work, lambda ids: check(buffer.get(ids))


def loading(folder: str, snapshot: bool, by_h5py: bool):
    """A file of a million steps of 17 floats, from the page cache."""
    import h5py

    import stepring as sr

    path = Path(tempfile.mkdtemp(dir=folder), "steps.h5")
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    rows = Shape("17", 1).rows(LOADED) | {"truncated": np.arange(LOADED) % 1000 == 999}
    with h5py.File(path, "w") as file:
        file.update(zip(names, rows.values(), strict=True))
    if snapshot:
        sr.load(path).save(path := path.with_name("snapshot.h5"))

    def read_all():
        arrays = []
        with h5py.File(path) as file:
            file.visititems(lambda _, it: arrays.append(it[()]) if hasattr(it, "shape") else None)
        return arrays

    def check_loaded(buffer):
        assert len(buffer) == LOADED
        check(buffer.sample(256))

    return (read_all, None) if by_h5py else (partial(sr.load, path), check_loaded)


def rows(folder: str) -> dict:
    """For each row: what prepares its work and, if it has one, what prepares its floor."""

    def both(prepare, *arguments):
        return partial(prepare, *arguments, False), partial(prepare, *arguments, True)

    conversions = [("float64", "float32"), ("uint8", "float32"), ("int64", "int32")]
    conversions += [("float32", "uint8"), ("float32", "float16")]
    return {
        "vector step of 256": of_grid("48", 256, "step", False),
        "vector step of 4,096": of_grid("48", 4096, "step", False),
        "vector step of 16, from tensors": of_grid("48", 16, "step", True),
        "extend of 10,000": of_grid("17", 1, "extend", EXTENDED),
        "step of 4,096, prioritized draw and update": (step_and_prioritized_draw,),
        "draw of 1": of_grid("17", 16, "draw", 1, False),
        "draw of 256, to_torch": of_grid("17", 16, "draw", 256, True),
        "draw of 32,768": of_grid("17", 16, "draw", 32768, False),
        **{f"{a} into {b}": both(converting, a, b) for a, b in conversions},
        "load of a flat file": both(loading, folder, False),
        "load of a snapshot": both(loading, folder, True),
        "sample 256": (
            partial(compared, "mujoco", "sample"),
            of_grid("17", 16, "draw", 256, False)[1],
        ),
        "prioritized draw and update": (partial(compared, "mujoco", "prioritized"),),
        "3-step returns": (
            partial(compared, "mujoco", "n_step"),
            of_grid("17", 16, "draw_3_steps", 256)[1],
        ),
        "32 sequences of 64": (partial(compared, "mujoco", "sequences"),),
        "one step": (partial(compared, "mujoco", "step"),),
        "vector step of 16": (partial(compared, "mujoco", "vector_step"),),
        "Humanoid, sample 256": (partial(compared, "humanoid", "sample"),),
        "Atari, sample 32": (partial(compared, "atari", "sample"),),
    }


def contender(build: str | None, folder: str, row: str, way: int):
    contenders.use_build(build)
    return rows(folder)[row][way]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="the rows with one of these words")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--buffers", type=int, default=3, help="made anew for each row and build")
    arguments = parser.parse_args()
    contenders.torch.set_num_threads(1)
    first = contenders.first_release()
    print("Microseconds a call:\n")
    print("| work | now | first release | faster by | floor | over the floor |")
    print("|---" * 6 + "|")
    with (
        tempfile.TemporaryDirectory() as folder,
        Contest(3, "fork", arguments.turns, 0.02) as contest,
    ):
        for row, ways in rows(folder).items():
            if not any(word in row for word in arguments.only):
                continue
            seats = [(None, 0), (first, 0), (None, 1)][: 1 + len(ways)]
            entries = {it: partial(contender, it[0], folder, row, it[1]) for it in seats}
            # Where a buffer's pages happen to lie can cost it a third of its speed.
            runs = [contest.run(entries).values() for _ in range(arguments.buffers)]
            now, old, *floor = map(min, zip(*runs, strict=True))
            ending = f"{figure(floor[0])} | {now / floor[0]:.2f}" if floor else " | "
            times = f"{figure(now)} | {figure(old)} | {old / now:.2f}"
            print(f"| {row} | {times} | {ending} |", flush=True)


if __name__ == "__main__":
    main()
