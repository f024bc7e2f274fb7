import runpy
from pathlib import Path

import pytest

docs = runpy.run_path(str(Path(__file__).parents[1] / "python" / "pages.py"))
# DI-engine needs an environment of its own, in which tests/ding runs its page.
PAGES = [page for page in docs["pages"](with_frameworks=True) if page != "docs/ding.md"]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs(page, tmp_path):
    docs["run"](page, tmp_path)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", docs["pages"](with_frameworks=True, released=True))
def test_the_code_of_a_released_page_still_runs(page, tmp_path):
    docs["run"](page, tmp_path, released=True)
