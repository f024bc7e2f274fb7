"""Starts the tests of cluster/ and the example, each in a network namespace with only loopback."""

import runpy
from pathlib import Path

import pytest

import stepring as sr

pytest.importorskip("ray")
ROOT = Path(__file__).parents[2]
run_isolated = runpy.run_path(str(ROOT / "tests/python/pages.py"))["run_isolated"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("cases", ["sampling", "lifetime", "values", "episodes", "queues"])
def test_on_a_local_cluster(cases):
    output = run_isolated(
        "-m", "pytest", ROOT / f"tests/frameworks/cluster/{cases}.py", timeout=580
    )
    assert " passed" in output


@pytest.mark.timeout(200)
def test_the_example_checks_what_it_got():
    assert "segments left: 0" in run_isolated(ROOT / "examples/ray_cluster.py", timeout=180)


def test_shard_numbers_go_round_and_pass_over_those_in_use():
    from stepring.ray._ids import LAST_SHARD, next_shard

    assert (next_shard(0, set()), next_shard(5, {1})) == (1, 6)
    assert next_shard(LAST_SHARD - 1, {LAST_SHARD, 1, 2, 4}) == 3


def test_without_a_cluster_none_is_started(monkeypatch):
    import ray

    import stepring.ray

    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    schema = sr.Schema.table({"x": sr.Field((), "int64")})
    for call in (
        lambda: stepring.ray.create("replay", schema, 100),
        lambda: stepring.ray.attach("replay", timeout=None),
        lambda: stepring.ray.remove("replay"),
    ):
        with pytest.raises(sr.NotFound, match=r"not connected to a Ray cluster.*ray\.init"):
            call()
