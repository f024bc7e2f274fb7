"""The Python blocks of the README and the docs, each page's as one program."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FRAMEWORKS = "ding|jax|minari|mpe2|pettingzoo|ray|sb3|stable_baselines3|tianshou|torch|torchrl"


def program(page):
    """The blocks, with all other lines blank, so that tracebacks have the page's line numbers."""
    lines, runs = [], False
    for line in (ROOT / page).read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        lines.append(line if runs and not is_fence else "")
        runs = line.strip() == "```python" if is_fence else runs
    return "\n".join(lines)


def pages(*, with_frameworks):
    """The pages that have code to run, and that import a framework or do not."""
    imports = re.compile(rf"^\s*(from|import) (stepring\.)?({FRAMEWORKS})\b", re.MULTILINE)
    paths = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
    programs = {str(path.relative_to(ROOT)): program(path) for path in paths}
    return [
        page
        for page, code in programs.items()
        if code.strip() and bool(imports.search(code)) == with_frameworks
    ]


def run(page, folder):
    # A real file, which spawned processes can import. The page's own name might hide a package.
    script = folder / f"page_{Path(page).stem}.py"
    script.write_text(program(page), encoding="utf-8")
    subprocess.run([sys.executable, script], cwd=folder, check=True)
