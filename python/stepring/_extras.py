"""Importing the frameworks that stepring does not depend on."""

from __future__ import annotations

import importlib
import re
from types import ModuleType

#: The oldest version of each framework that works, as the extras in pyproject.toml have them.
OLDEST = {
    "av": "14",
    "ding": "0.5.3",
    "gymnasium": "1.1",
    "pettingzoo": "1.25",
    "pyarrow": "15",
    "ray": "2.40",
    "rerun": "0.23.2",
    "stable_baselines3": "2.7",
    "tianshou": "2",
    "torch": "2.3",
    "torchrl": "0.15",
    "zarr": "2.16",
}
#: What to install for an extra that is not named after its package. Messages name these, since
#: stepring itself is in no package index.
PACKAGES = {
    "bfloat16": "ml_dtypes",
    "ding": "DI-engine",
    "lerobot": "av pyarrow",
    "sb3": "stable-baselines3",
    "view": "rerun-sdk",
}


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an ImportError that names the extra which installs it."""
    package, packages = module.partition(".")[0], PACKAGES.get(extra, extra)
    remedy = f"for the extra {extra!r}, run `pip install {packages}"
    try:
        version = str(getattr(importlib.import_module(package), "__version__", ""))
        if () < _numbers(version) < _numbers(OLDEST.get(package, "")):
            raise ImportError(
                f"this part of stepring needs {package} {OLDEST[package]} or newer, and "
                f"{version} is installed: {remedy} --upgrade`",
                name=module,
            )
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A framework that is installed but broken has its own story to tell.
        if (error.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"this part of stepring needs {module}, which is not installed: {remedy}`", name=module
        ) from error


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
