import subprocess

import pytest

import stepring as sr
from pages import pages, run


@pytest.mark.parametrize("page", pages(with_frameworks=False))
def test_the_code_of_a_page_runs(page, tmp_path):
    run(page, tmp_path)


@pytest.mark.parametrize("page", pages(with_frameworks=False, released=True))
def test_the_code_of_a_released_page_still_runs(page, tmp_path):
    run(page, tmp_path, released=True)


def test_blocks_share_a_namespace_and_a_failure_names_its_line(tmp_path, capfd):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\nx = 1\n```\n```python notest\nx = 2\n```\n```python\nassert x > 1\n```"
    )
    with pytest.raises(subprocess.CalledProcessError):
        run(page, tmp_path)
    error = capfd.readouterr().err
    assert "line 8" in error and "AssertionError" in error


def test_the_program_of_the_readme_goes_on_from_its_last_run(tmp_path, capfd):
    written = [0]
    for _ in range(3):
        run("README.md", tmp_path)
        written.append(int(capfd.readouterr().out.split()[0]))
        assert sr.load(tmp_path / "checkpoints").steps_written == written[-1]
        assert written[-1] >= written[-2] + 10_000
