"""Times stepring beside the other buffers, each in a process of its own, and prints the table."""

import argparse
import json
import os
import subprocess
from functools import partial
from pathlib import Path

import libraries
from columns import Numpy
from ours import Stepring
from timing import Contest, microseconds
from workloads import WORKLOADS

ROWS = {
    "sample 256": ("mujoco", "sample"),
    "prioritized draw and update": ("mujoco", "prioritized"),
    "3-step returns": ("mujoco", "n_step"),
    "32 sequences of 64": ("mujoco", "sequences"),
    "one step": ("mujoco", "step"),
    "vector step of 16": ("mujoco", "vector_step"),
    "Humanoid, sample 256": ("humanoid", "sample"),
    "Atari, sample 32": ("atari", "sample"),
}
LIBRARIES = {
    "cpprb": libraries.Cpprb,
    "Tianshou": libraries.Tianshou,
    "SB3": libraries.Sb3,
    "TorchRL": libraries.Torchrl,
}
BUFFERS = {"stepring": Stepring, "NumPy": Numpy, **LIBRARIES, "Flashbax": libraries.Flashbax}

Times = dict[str, dict[str, float]]


def contender(name: str, row: str):
    """What to time for a row, and what checks it. Of several ways, the fastest."""
    workload, operation = ROWS[row]
    work = getattr(BUFFERS[name](WORKLOADS[workload]), operation)()
    if name == "stepring":
        return work
    return work if callable(work) else min(work, key=microseconds), None


def floor() -> str:
    command = ["cargo", "bench", "--quiet", "--no-default-features", "--bench", "floor"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, text=True)


def table(times: Times) -> str:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"

    lines = [["work", *times, "over the best library", "over NumPy"], ["---"] * (len(times) + 3)]
    for row, ours in times["stepring"].items():
        rivals = (
            [times[it][row] for it in group if row in times.get(it, {})]
            for group in (LIBRARIES, ["NumPy"])
        )
        ratios = [f"{min(group) / ours:.1f}x" if group else "" for group in rivals]
        lines.append([row, *(figure(column.get(row)) for column in times.values()), *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(times: Times, path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(2, 4, figsize=(12, 5), layout="constrained")
    for axes, row in zip(grid.flat, times["stepring"], strict=False):
        ranked = sorted(((it[row], name) for name, it in times.items() if row in it), reverse=True)
        values, names = zip(*ranked, strict=True)
        colours = ["#d9480f" if name == "stepring" else "#adb5bd" for name in names]
        labels = [f"{value:.0f}" if value >= 10 else f"{value:.2g}" for value in values]
        axes.bar_label(axes.barh(names, values, color=colours), labels, padding=2)
        axes.set(title=row, xticks=[], xlim=(0, max(values) * 1.22))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Microseconds a call (shorter is better)")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--against", nargs="*", choices=list(BUFFERS)[1:], default=list(BUFFERS)[1:]
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--no-floor", action="store_true", help="skip the bare Rust loop")
    parser.add_argument("--chart", type=Path, help="draw the times in this image")
    parser.add_argument("--json", type=Path, help="keep the times in this file")
    arguments = parser.parse_args()
    # At these sizes torch is fastest on one thread.
    os.environ.update(OMP_NUM_THREADS="1", RL_LOGGING_LEVEL="WARNING")
    names = ["stepring", *arguments.against]
    times: Times = {name: {} for name in names}
    with Contest(len(names)) as contest:
        for row in arguments.rows:
            able = [name for name in names if hasattr(BUFFERS[name], ROWS[row][1])]
            entries = {name: partial(contender, name, row) for name in able}
            for name, time in contest.run(entries).items():
                times[name][row] = time
    print(f"Microseconds a call:\n\n{table(times)}")
    if not arguments.no_floor:
        print(f"\nThe floor of the first row, in Rust:\n{floor()}")
    if arguments.json:
        arguments.json.write_text(json.dumps(times, indent=2))
    if arguments.chart:
        chart(times, arguments.chart)


if __name__ == "__main__":
    main()
