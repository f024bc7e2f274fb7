import inspect
import re
import signal
import subprocess
import sys
import time

import pytest

import stepring as sr
from pages import ROOT, pages, programs, run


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


def test_a_whole_program_cannot_lean_on_the_other_blocks(tmp_path, capfd):
    page = tmp_path / "page.md"
    page.write_text('```python\nx = 1\n```\n```python\n"""Whole."""\nprint(x)\n```')
    with pytest.raises(subprocess.CalledProcessError):
        run(page, tmp_path)
    error = capfd.readouterr().err
    assert "line 6" in error and "NameError" in error


def test_the_program_of_the_readme_goes_on_from_its_last_run(tmp_path, capfd):
    saved = 0
    for _ in range(3):
        run("README.md", tmp_path)
        written, before = int(capfd.readouterr().out.split()[0]), saved
        saved = sr.load(tmp_path / "checkpoints").steps_written
        assert before + 10_000 <= saved <= written


def test_the_agent_of_the_tutorial_learns_and_a_restart_keeps_it(tmp_path):
    (tmp_path / "taxi.py").write_text(*programs("docs/tutorial.md"))
    saved = 0
    for updates in [], ["0"]:
        command = [sys.executable, "taxi.py", *updates]
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert f"Starting from {saved} steps" in output
        assert int(re.search(r"delivered (\d+)", output)[1]) >= 95
        saved = sr.load(tmp_path / "checkpoints").steps_written


def test_the_job_of_the_guide_resumes_after_sigterm(tmp_path):
    (tmp_path / "train.py").write_text(programs("docs/jobs.md")[0])
    update = 0
    for _ in range(2):
        command = [sys.executable, "train.py", "run", str(10**9)]
        snapshots = set(tmp_path.glob("run/snapshot-*"))
        with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as job:
            try:
                assert f"starting at update {update}," in job.stdout.readline()
                while job.poll() is None and set(tmp_path.glob("run/snapshot-*")) <= snapshots:
                    time.sleep(0.01)
            finally:
                job.send_signal(signal.SIGTERM)
        assert job.returncode == 143
        saved = sr.load(tmp_path / "run").metadata
        assert saved["update"] > update and (tmp_path / "run" / saved["model"]).exists()
        update = saved["update"]


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_the_links_of_a_page_outside_the_site_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = ROOT / (path or page)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", it).replace(" ", "-") for it in titles]


def test_the_reference_has_every_public_name():
    reference = "".join(path.read_text() for path in ROOT.glob("docs/reference/*.rst"))
    assert set(re.findall(r"auto\w+:: (\w+)", reference)) >= set(sr.__all__) - {"__version__"}


def test_every_error_is_public_under_the_name_that_tracebacks_show():
    errors = [it for it in vars(sr._errors).values() if inspect.isclass(it)]
    assert sr.Gone in errors
    for error in errors:
        assert error.__module__ == "stepring" and error.__name__ in sr.__all__


def test_a_list_of_arguments_has_those_of_the_signature():
    classes = [it for it in map(vars(sr).get, sr.__all__) if inspect.isclass(it)]
    methods = [getattr(it, name) for it in classes for name in vars(it) if name[0] != "_"]
    checked = 0
    for function in [*map(vars(sr).get, sr.__all__), *methods]:
        if listed := re.search(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(function) or "", re.M):
            names = [name for name in inspect.signature(function).parameters if name != "self"]
            assert re.findall(r"^    (\w+):", listed[1], re.M) == names, function
            checked += 1
    assert checked > 30
