"""scripts/versions is too slow for every run, so this sees that it would test what is claimed."""

import re

from pages import ROOT

PROJECT = (ROOT / "pyproject.toml").read_text()


def test_the_oldest_python_is_the_same_everywhere():
    oldest = re.search(r"Language :: Python :: (3\.\d+)", PROJECT)[1]
    assert f'requires-python = ">={oldest}"' in PROJECT
    assert f'"abi3-py{oldest.replace(".", "")}"' in (ROOT / "Cargo.toml").read_text()


def test_every_dependency_is_run_at_its_lowest_version():
    dependencies = PROJECT[PROJECT.index("\ndependencies =") : PROJECT.index("[project.scripts]")]
    bounds = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', dependencies))
    assert f"DI-engine=={bounds.pop('DI-engine')} " in (ROOT / "scripts/ding-env").read_text()
    runs = re.findall(r'lowest="(.*?)"', (ROOT / "scripts/versions").read_text())
    assert set(" ".join(runs).split()) == bounds.keys()
