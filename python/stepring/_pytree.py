"""Runs a registration with JAX as soon as JAX is there, without importing it.

JAX knows a pytree only by registration, and has no entry point that runs when it is imported.
A batch may be older than that import, so checking whenever one is made would not be enough.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_TREE_UTIL = "jax.tree_util"


def when_jax_loads(register: Callable[[ModuleType], None]) -> None:
    """Call `register(jax.tree_util)` now, or right after that module has been executed."""
    if _TREE_UTIL in sys.modules:
        register(sys.modules[_TREE_UTIL])
        return

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            register(module)
            finder.done = True

    class Finder:
        # It stays on sys.meta_path, which another thread may be walking.
        done = False

        def find_spec(
            self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            if name != _TREE_UTIL or self.done:
                return None
            spec = PathFinder.find_spec(name, path, target)
            if spec is None or not isinstance(spec.loader, SourceFileLoader):
                return None
            spec.loader = Loader(name, spec.loader.path)
            return spec

    finder = Finder()
    sys.meta_path.insert(0, finder)
