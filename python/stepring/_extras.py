"""Importing the frameworks that stepring does not depend on."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the extra which installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A framework that is installed but broken has its own story to tell.
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"this part of stepring needs {module}, which is not installed: "
            f"run `pip install 'stepring[{extra}]'`",
            name=module,
        ) from error
