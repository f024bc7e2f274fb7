"""Lists everything public in Python, Rust and the command line, and compares with surface.txt.

A line that is lost or changed is a break for somebody's program. `--update` accepts the listing.
Run it after `cargo doc --no-deps`, with the package importable.
"""

import ast
import difflib
import html
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "python" / "stepring"
PLUMBING = {"__getstate__", "__setstate__", "__reduce__", "__repr__"}


def parse(module: Path) -> list[ast.stmt]:
    forms = module.with_suffix(".py"), module.with_suffix(".pyi"), module / "__init__.py"
    return ast.parse(next(filter(Path.exists, forms)).read_text()).body


def definition(module: Path, name: str) -> tuple[Path, ast.stmt | None]:
    """Follow imports within the package to where a name is defined."""
    for node in parse(module):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and node.level:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    folder = (module / "_" if module.is_dir() else module).parents[node.level - 1]
                    return definition(folder.joinpath(*(node.module or "").split(".")), alias.name)
    return module, None


def is_public(name: str) -> bool:
    return not name.startswith("_") or (name.endswith("__") and name not in PLUMBING)


def is_handed_out(method: ast.FunctionDef) -> bool:
    """Whether this is the constructor of a class that only the package makes."""
    return method.name == "__init__" and any(
        argument.arg in {"native", "spec", "link"} for argument in method.args.args
    )


def members(module: Path, node: ast.ClassDef) -> list[ast.stmt]:
    """Its own, and those of its bases in the package."""
    bases = (definition(module, ast.unparse(base)) for base in node.bases)
    inherited = (members(home, base) for home, base in bases if isinstance(base, ast.ClassDef))
    return [*node.body, *(member for body in inherited for member in body)]


def describe(path: str, module: Path, node: ast.stmt | None) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef):
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        marks = "".join(f" @{ast.unparse(mark)}" for mark in node.decorator_list)
        yield f"{path}({ast.unparse(node.args)}){marks}"
    elif isinstance(node, ast.ClassDef):
        yield f"{path}: class({', '.join(map(ast.unparse, node.bases))})"
        for member in members(module, node):
            if isinstance(member, ast.FunctionDef):
                if is_public(member.name) and not is_handed_out(member):
                    yield from describe(f"{path}.{member.name}", module, member)
            elif isinstance(member, ast.AnnAssign) and is_public(ast.unparse(member.target)):
                default = f" = {ast.unparse(member.value)}" if member.value else ""
                yield f"{path}.{ast.unparse(member.target)}{default}"
    else:
        yield path


def python() -> Iterator[str]:
    inner = sorted(path.with_suffix("") for path in PACKAGE.glob("[a-z]*") if path.stem != "py")
    for module in [PACKAGE, *inner]:
        prefix = ".".join(module.relative_to(PACKAGE.parent).parts)
        (names,) = (
            ast.literal_eval(node.value)
            for node in parse(module)
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
        )
        for name in names:
            # An override comes first, and hides what it overrides.
            seen = {}
            for line in describe(f"{prefix}.{name}", *definition(module, name)):
                seen.setdefault((line.split("(")[0], line.endswith(".setter")), line)
            yield from seen.values()


def rust() -> Iterator[str]:
    declarations = re.compile(
        r'class="rust item-decl">(.*?)</pre>|<h[34] class="code-header">((?:pub|impl).*?)</h[34]>',
        re.DOTALL,
    )
    for page in sorted((ROOT / "target/doc/stepring").glob("*.*.html")):
        own = re.split('id="(?:synthetic|blanket)-implementations"', page.read_text())[0]
        for found in declarations.finditer(own):
            text = re.sub(r"<summary.*?</summary>|<[^>]*>|ⓘ", "", found[1] or found[2], flags=re.S)
            words = " ".join(html.unescape(text).split())
            if "Structural" not in words:
                yield f"stepring::{page.name.split('.')[1]}: {words}"


def command_line(*command: str) -> Iterator[str]:
    text = subprocess.check_output([sys.executable, "-m", "stepring", *command, "-h"], text=True)
    arguments = re.findall(r"^ +(?:-\w, )?(--[\w-]+|[<[][A-Z]+[]>])", text, re.MULTILINE)
    yield " ".join(["$ stepring", *command, *arguments])
    if not command:
        for name in re.findall(r"^  ([a-z]+) ", text, re.MULTILINE):
            yield from command_line(name) if name != "help" else ()


def main() -> None:
    path, listing = ROOT / "surface.txt", [*python(), *rust(), *command_line()]
    if sys.argv[1:] == ["--update"]:
        path.write_text("".join(f"{line}\n" for line in listing))
    elif changes := list(difflib.unified_diff(path.read_text().splitlines(), listing, n=0)):
        advice = "The public surface has changed. If that breaks nothing, run this with --update."
        sys.exit("\n".join([*changes[2:], advice]))


if __name__ == "__main__":
    main()
