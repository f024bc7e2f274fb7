"""Times a vector step and a draw for every mix of envs, row width, batch and kind of value.

    python benches/speed/grid.py --chart grid.png
    python benches/speed/grid.py --widths 48 --envs 4096 --work step --against "bare loop"

With `--json`, each run adds its cells to that file, and the chart shows all that it has.
"""

import argparse
import gc
import importlib
import itertools
import json
import os
from functools import partial
from pathlib import Path

import bare
import contenders
from shapes import WIDTHS, Shape
from timing import Contest, figure

ENVS = [1, 16, 256, 4096]
WORK = ["step", "32", "256", "4096", "32768"]
KINDS = ["arrays", "tensors"]
LIBRARIES = {"cpprb": contenders.Cpprb, "SB3": contenders.Sb3, "TorchRL": contenders.Torchrl}
MODULES = {"cpprb": "cpprb", "SB3": "stable_baselines3", "TorchRL": "torchrl.data"}
BUFFERS = {
    "stepring": contenders.Stepring,
    "first release": contenders.Stepring,
    "bare loop": bare.Bare,
    "NumPy": contenders.Numpy,
    **LIBRARIES,
}
RIVALS = {
    "the best library": list(LIBRARIES),
    "NumPy": ["NumPy"],
    "the first release": ["first release"],
    "the bare loop": ["bare loop"],
}

# For "width envs work kind", the microseconds of each buffer.
Times = dict[str, dict[str, float]]

_buffers: dict = {}


def contender(name: str, folder: str | None, shape: Shape, work: str, kind: str):
    """Runs in the contender's own process, which keeps its buffer from cell to cell."""
    contenders.use_build(folder)
    if shape not in _buffers:
        _buffers.clear()
        gc.collect()
        _buffers[shape] = BUFFERS[name](shape)
    buffer, tensors = _buffers[shape], kind == "tensors"
    return buffer.step(tensors) if work == "step" else buffer.draw(int(work), tensors)


def speedup(cell: dict[str, float], rival: str) -> float:
    times = [cell[name] for name in RIVALS[rival] if name in cell]
    return min(times, default=float("nan")) / cell.get("stepring", 1)


def chart(times: Times, path: Path) -> None:
    import matplotlib.pyplot as plt
    import numpy as np

    rows, columns = list(itertools.product(WIDTHS, ENVS)), list(itertools.product(KINDS, WORK))
    cells = [
        [times.get(f"{width} {envs} {work} {kind}", {}) for kind, work in columns]
        for width, envs in rows
    ]
    panels = {
        f"Against {rival}": [[speedup(cell, rival) for cell in row] for row in cells]
        for rival in RIVALS
    }
    picture, grid = plt.subplots(2, 2, figsize=(12.5, 10.5), layout="constrained")
    for axes, (title, ratios) in zip(grid.flat, panels.items(), strict=True):
        axes.imshow(np.log2(ratios), cmap="RdBu", vmin=-5, vmax=5, aspect="auto")
        for (row, column), ratio in np.ndenumerate(ratios):
            text = "" if np.isnan(ratio) else f"{ratio:.{0 if ratio >= 10 else 1 + (ratio < 1)}f}"
            colour = "white" if abs(np.log2(ratio)) > 3.2 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, size=9)
        labels = [work if work == "step" else f"draw\n{int(work):,}" for _, work in columns]
        axes.set_xticks(range(len(columns)), labels, size=9)
        axes.set_yticks(range(len(rows)), [f"{width} x {envs:,}" for width, envs in rows], size=9)
        axes.secondary_xaxis("top").set_xticks([2, 2 + len(WORK)], KINDS)
        axes.axvline(len(WORK) - 0.5, color="white", linewidth=3)
        for row in range(len(ENVS), len(rows), len(ENVS)):
            axes.axhline(row - 0.5, color="white", linewidth=3)
        axes.set(title=title, ylabel="row width x envs")
    picture.suptitle("How many times as fast stepring is. In red cells, below 1, it loses.")
    picture.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--widths", nargs="*", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--envs", nargs="+", type=int, default=ENVS)
    parser.add_argument("--work", nargs="+", default=WORK, help='"step", or the size of a draw')
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    rivals = list(BUFFERS)[1:]
    parser.add_argument("--against", nargs="*", choices=rivals, default=rivals)
    parser.add_argument("--turns", type=int, default=5, help="of each buffer in each cell")
    parser.add_argument("--chart", type=Path, help="draw the grid in this image")
    parser.add_argument("--json", type=Path, help="keep the times in this file")
    arguments = parser.parse_args()
    os.environ.update(RL_LOGGING_LEVEL="WARNING")
    contenders.torch.set_num_threads(1)

    names, kept = ["stepring", *arguments.against], arguments.json
    times: Times = json.loads(kept.read_text()) if kept and kept.exists() else {}
    folders = {"first release": contenders.first_release()} if "first release" in names else {}
    # Imported before the processes fork, so that it happens once.
    for name in set(names) & set(MODULES):
        importlib.import_module(MODULES[name])
    print(f"Microseconds a call:\n\n| width | envs | work | kind | {' | '.join(names)} |")
    print("|---" * (4 + len(names)) + "|")
    axes = arguments.widths, arguments.envs, arguments.work, arguments.kinds
    with Contest(len(names), "fork", arguments.turns, turn_seconds=0.008) as contest:
        for width, envs, work, kind in itertools.product(*axes):
            cell = Shape(width, envs), work, kind
            found = contest.run(
                {it: partial(contender, it, folders.get(it), *cell) for it in names}
            )
            times[f"{width} {envs} {work} {kind}"] = found
            figures = " | ".join(map(figure, found.values()))
            print(f"| {width} | {envs} | {work} | {kind} | {figures} |", flush=True)
            if kept:
                kept.write_text(json.dumps(times, indent=1))
    if arguments.chart:
        chart(times, arguments.chart)


if __name__ == "__main__":
    main()
