"""The Python blocks of the README and the docs, as programs.

A block that begins with a docstring is a whole program, and runs by itself, as it would for a
reader who copies it. The other blocks of a page run together as one.

With `released=True`, the pages are those of the first release, from the git history.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAMEWORKS = "ding|jax|minari|mpe2|pettingzoo|ray|sb3|stable_baselines3|tianshou|torch|torchrl"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
NO_NAMESPACE = 77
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


def programs(page, released=False):
    """Each has the page's other lines blank, so that tracebacks have the page's line numbers."""
    source, shared, whole = text(page, released), "", []
    for block in BLOCK.finditer(source):
        line, code = source.count("\n", 0, block.start(1)), block[1]
        if code.startswith('"""'):
            whole.append("\n" * line + code)
        else:
            shared += "\n" * (line - shared.count("\n")) + code
    return [shared, *whole] if shared else whole


def program(page, released=False):
    """All of a page's code, to look through."""
    return "\n".join(programs(page, released))


def imports(code, packages):
    return bool(re.search(rf"^\s*(from|import) (stepring\.)?({packages})\b", code, re.MULTILINE))


def pages(*, with_frameworks, released=False):
    """The pages that have code to run, and that import a framework or do not."""
    if released:
        names = git("ls-tree", "-r", "--name-only", FIRST_RELEASE, "docs").splitlines()
    else:
        names = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*"))
    codes = {it: program(it, released) for it in ["README.md", *names] if it.endswith(".md")}
    return [
        page
        for page, code in codes.items()
        if code.strip() and imports(code, FRAMEWORKS) == with_frameworks
    ]


def run(page, folder, released=False):
    for number, code in enumerate(programs(page, released)):
        # A real file, which spawned processes can import. The page's own name might hide a package.
        script = folder / f"page_{Path(page).stem}_{number}.py"
        script.write_text(code, encoding="utf-8")
        if imports(code, "ray"):
            print(run_isolated(script, cwd=folder, timeout=200))
        else:
            subprocess.run([sys.executable, script], cwd=folder, check=True)


def run_isolated(*arguments, cwd=None, timeout):
    """Run Python in a network namespace with only loopback, as Ray needs, and give its output."""
    # Short, because Ray puts sockets there. It also takes Ray's logs and its token.
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        finished = subprocess.run(
            [sys.executable, ROOT / "scripts/loopback", sys.executable, *arguments],
            env={**os.environ, "HOME": home, "RAY_TMPDIR": home},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
    if finished.returncode == NO_NAMESPACE:
        pytest.skip(finished.stdout.strip())
    assert finished.returncode == 0, finished.stdout
    return finished.stdout
