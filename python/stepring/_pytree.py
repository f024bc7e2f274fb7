"""Makes Batch and Ragged pytrees for JAX and torch, as soon as either is there.

Both know a pytree only by registration, and neither has an entry point that runs when it is
imported. A batch may be older than that import, so checking whenever one is made would not do.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from ._batch import Batch, _wrap
from ._ragged import Ragged

# Children with their keys, and what else it takes to put them together again.
_Flat = tuple[list[tuple[Any, Any]], tuple[Any, ...]]


def _flatten_batch(key_class: Any, batch: Batch) -> _Flat:
    # Sorted like a dict's keys in JAX, so that the order of assignment never causes a new trace.
    keys = tuple(sorted(batch._data))
    return [(key_class(key), batch._data[key]) for key in keys], keys


def _unflatten_batch(keys: Iterable[str], children: Iterable[Any]) -> Batch:
    return _wrap(dict(zip(keys, children, strict=True)))


def _flatten_ragged(key_class: Any, ragged: Ragged) -> _Flat:
    return [(key_class(it), getattr(ragged, it)) for it in ("values", "offsets")], ragged.shape


def _unflatten_ragged(shape: tuple[int, ...], children: Iterable[Any]) -> Ragged:
    values, offsets = children
    return Ragged._of(values, offsets, shape)


def _nodes(dict_key: Any, attribute_key: Any) -> list[tuple[type, Any, Any]]:
    return [
        (Batch, functools.partial(_flatten_batch, dict_key), _unflatten_batch),
        (Ragged, functools.partial(_flatten_ragged, attribute_key), _unflatten_ragged),
    ]


def _tell_jax(tree_util: ModuleType) -> None:
    for node in _nodes(tree_util.DictKey, tree_util.GetAttrKey):
        tree_util.register_pytree_with_keys(*node)


def _tell_torch(pytree: ModuleType) -> None:
    def register(kind: type, with_keys: Any, unflatten: Any) -> None:
        def flatten(node: Any) -> tuple[list[Any], Any]:
            children, context = with_keys(node)
            return [child for _, child in children], context

        pytree.register_pytree_node(
            kind,
            flatten,
            lambda children, context: unflatten(context, children),
            flatten_with_keys_fn=with_keys,
            serialized_type_name=f"stepring.{kind.__name__}",
            to_dumpable_context=list,
            from_dumpable_context=tuple,
        )

    # A torch that is too old to have keys must still import.
    if hasattr(pytree, "MappingKey"):
        for node in _nodes(pytree.MappingKey, pytree.GetAttrKey):
            register(*node)


class _Finder:
    """Runs a registration right after its module has been executed.

    It stays on `sys.meta_path` for good, since another thread may be walking that list.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[ModuleType], None]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in (waiting := self.waiting):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                if register := waiting.pop(name, None):
                    register(module)

        spec.loader = Loader(name, spec.loader.path)
        return spec


def register_pytrees() -> None:
    """Tell each framework now if it is imported, and otherwise when it is. This imports neither."""
    finder = _Finder()
    for name, register in {"jax.tree_util": _tell_jax, "torch.utils._pytree": _tell_torch}.items():
        if name in sys.modules:
            register(sys.modules[name])
        else:
            finder.waiting[name] = register
    if finder.waiting:
        sys.meta_path.insert(0, finder)
