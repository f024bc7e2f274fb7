"""The code of docs/ding.md, which needs DI-engine's environment."""

import runpy
from pathlib import Path

import pytest

docs = runpy.run_path(str(Path(__file__).parents[1] / "python" / "pages.py"))


@pytest.mark.timeout(300)
def test_the_code_of_the_page_runs(tmp_path):
    assert "stepring.ding" in docs["program"]("docs/ding.md")
    docs["run"]("docs/ding.md", tmp_path)
