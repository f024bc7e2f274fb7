"""The Python blocks of the README and the docs, each page's as one program.

With `released=True`, the pages are those of the first release, from the git history.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FRAMEWORKS = "ding|jax|minari|mpe2|pettingzoo|ray|sb3|stable_baselines3|tianshou|torch|torchrl"
FIRST_RELEASE = "feb1bc88cf4d2e8984ca4810ceccfc7ad171d39a"
# For each released page that a deliberate break stops, the changelog's upgrade step, as pairs of
# old and new text.
UPGRADES = {}


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=ROOT, encoding="utf-8")


def text(page, released):
    if not released:
        return (ROOT / page).read_text(encoding="utf-8")
    upgraded = git("show", f"{FIRST_RELEASE}:{page}")
    for old, new in UPGRADES.get(page, []):
        assert old in upgraded
        upgraded = upgraded.replace(old, new)
    return upgraded


def program(page, released=False):
    """The blocks, with all other lines blank, so that tracebacks have the page's line numbers."""
    lines, runs = [], False
    for line in text(page, released).splitlines():
        is_fence = line.startswith("```")
        lines.append(line if runs and not is_fence else "")
        runs = line.strip() == "```python" if is_fence else runs
    return "\n".join(lines)


def pages(*, with_frameworks, released=False):
    """The pages that have code to run, and that import a framework or do not."""
    imports = re.compile(rf"^\s*(from|import) (stepring\.)?({FRAMEWORKS})\b", re.MULTILINE)
    if released:
        names = git("ls-tree", "-r", "--name-only", FIRST_RELEASE, "docs").splitlines()
    else:
        names = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*"))
    programs = {it: program(it, released) for it in ["README.md", *names] if it.endswith(".md")}
    return [
        page
        for page, code in programs.items()
        if code.strip() and bool(imports.search(code)) == with_frameworks
    ]


def run(page, folder, released=False):
    # A real file, which spawned processes can import. The page's own name might hide a package.
    script = folder / f"page_{Path(page).stem}.py"
    script.write_text(program(page, released), encoding="utf-8")
    subprocess.run([sys.executable, script], cwd=folder, check=True)
