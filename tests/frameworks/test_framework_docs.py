import runpy
from pathlib import Path

import pytest

docs = runpy.run_path(str(Path(__file__).parents[1] / "python" / "pages.py"))


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", docs["pages"](with_frameworks=True))
def test_the_code_of_a_page_runs(page, tmp_path):
    docs["run"](page, tmp_path)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", docs["pages"](with_frameworks=True, released=True))
def test_the_code_of_a_released_page_still_runs(page, tmp_path):
    docs["run"](page, tmp_path, released=True)
