"""Nodes and actors come and go, and snapshots move between clusters."""

import contextlib
import itertools
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from nodes import SCHEMA, assert_drawn_as, eventually, started, write

import stepring as sr
import stepring.ray

STORED = Path(__file__).parents[2] / "stored/v1"
FIRST = {"head": 1000, "a": 2000, "b": 3000}


@pytest.fixture(scope="module")
def nodes():
    with started("a", "b") as nodes:
        yield nodes


def fill(nodes, buffer):
    ray.get([nodes.start(node, write, buffer, first, [7, 13]) for node, first in FIRST.items()])
    rows = buffer.read()
    buffer.update_priorities(rows.id, rows.obs)
    return buffer


@pytest.fixture(scope="module")
def buffer(nodes):
    with stepring.ray.create("replay", SCHEMA, 200, lanes=2, patience=60) as buffer:
        yield fill(nodes, buffer)


def contents(buffer, *more):
    rows = buffer.read()
    rows = rows[np.argsort(rows.obs)]
    keys = ("obs", "action", "next_obs", "reward", "terminated", "priority", "step", *more)
    return {key: rows[key].tolist() for key in keys}


def actor_on(nodes, node, name="replay"):
    [segment] = nodes.folder.glob(f"{node}/stepring.{name}.*")
    return ray.get_actor(segment.name.partition(".")[2].replace(".", "/"), namespace="stepring")


def pid_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda _: os.getpid()), timeout=60)


def nodes_drawn(sampler):
    return set(sampler.sample(500).obs // 1000)


def test_a_killed_actor_has_a_successor_that_lost_nothing(nodes, buffer):
    sampler = buffer.sampler(order=sr.Prioritized(1, 1), seed=0)
    before, batches = contents(buffer, "id"), sampler.batches(64)
    next(batches)
    actor, directory = actor_on(nodes, "a"), ray.get_actor("replay", namespace="stepring")
    pids = pid_of(actor), pid_of(directory)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    drawn = sr.Batch.cat(itertools.islice(batches, 300))
    assert_drawn_as(drawn.obs, before["obs"], before["priority"])
    assert contents(stepring.ray.attach("replay"), "id") == before
    assert not {pid_of(actor), pid_of(directory)} & set(pids)


@pytest.mark.filterwarnings("ignore:shard .* is lost")
def test_an_actor_that_ray_will_not_restart_is_replaced(nodes, buffer):
    before = contents(buffer, "id")
    ray.kill(actor_on(nodes, "b"), no_restart=True)
    buffer.update_priorities(before["id"], 7.0)
    eventually(lambda: buffer.read().priority == pytest.approx([7] * 60))
    buffer.update_priorities(before["id"], before["obs"])
    assert contents(buffer, "id") == before


def test_local_rows_need_no_actor(nodes, buffer):
    pid = pid_of(actor_on(nodes, "head"))
    with stopped(pid):
        assert nodes_drawn(buffer.sampler()) == {1, 2, 3}


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_snapshot_comes_back_on_as_many_nodes_with_its_ids(nodes, buffer, tmp_path):
    buffer.save(tmp_path), buffer.save(tmp_path, {"update": 7})
    assert len(list(tmp_path.glob("*/*.h5"))) == 3
    with stepring.ray.create("same", SCHEMA, 200, lanes=2, restore=tmp_path) as same:
        assert contents(same, "id") == contents(buffer, "id")
        assert (stepring.ray.attach("same").metadata, buffer.metadata) == ({"update": 7}, {})
    assert len(nodes.segments()) == 3
    with pytest.raises(sr.NotFound, match="no buffer 'same'"):
        len(same)


def test_a_snapshot_comes_back_on_fewer_nodes_and_on_more(nodes, buffer, tmp_path):
    buffer.save(tmp_path / "three")
    options = {"restore": tmp_path / "three", "resource": "worker"}
    with stepring.ray.create("two", SCHEMA, 200, lanes=2, **options) as two:
        assert sorted(shard["steps"] for shard in two.stats()["shards"]) == [20, 40]
        assert contents(two) == contents(buffer)
        with pytest.raises(sr.NotFound, match="resource 'worker'"):
            two.writer()
        two.save(tmp_path / "two")
    with stepring.ray.create("three", SCHEMA, 200, lanes=2, restore=tmp_path / "two") as three:
        assert contents(three) == contents(buffer)
        assert_drawn_as(three.sample(20_000).obs, contents(buffer)["obs"])
    # The first has too few rows for the steps, and the second for the episodes' first rows too.
    for capacity in (30, 62):
        with pytest.raises(sr.NoSpace):
            stepring.ray.create("small", SCHEMA, capacity, restore=tmp_path / "two", resource="a")
    assert len(nodes.segments()) == 3


def test_the_snapshot_and_the_sampler_state_of_the_first_release_come_back(nodes, tmp_path):
    folder = shutil.copytree(STORED / "cluster", tmp_path / "cluster")
    with stepring.ray.create("old", SCHEMA, 40, lanes=2, restore=folder, patience=60) as old:
        rows = old.read()
        with np.load(STORED / "cluster_held.npz") as held:
            for key, column in held.items():
                np.testing.assert_array_equal(rows[key], column, err_msg=key)
        stored = json.loads((STORED / "cluster_sampler.json").read_text())
        sampler = old.sampler(order=sr.Prioritized(1, 0.5))
        sampler.load_state_dict(stored)
        assert sampler.state_dict() == stored
        assert np.isin(sampler.sample(16).id, rows.id).all()
        old.save(folder), old.save(folder)


def test_a_folder_belongs_to_one_run(nodes, buffer, tmp_path):
    def create(name, folder, **options):
        return stepring.ray.create(name, SCHEMA, 200, lanes=2, restore=tmp_path / folder, **options)

    buffer.save(tmp_path / "first")
    next(tmp_path.glob("first/shards-*")).chmod(0o700)
    files = sorted(tmp_path.rglob("*"))
    with create("other", "none", resource="a") as other:
        with pytest.raises(sr.AlreadyExists, match="another run"):
            other.save(tmp_path / "first")
        with pytest.raises(sr.AlreadyExists, match="neither saved"):
            create("other", "first", resource="a", exist_ok=True)
    assert sorted(tmp_path.rglob("*")) == files
    create("replay", "first", exist_ok=True)
    with create("resumed", "first", resource="a") as resumed:
        create("resumed", "first", resource="a", exist_ok=True)
        resumed.save(tmp_path / "first")
    assert [it.stat().st_mode & 0o777 for it in tmp_path.glob("first/shards-*")] == [0o700]
    # The buffer that was left in the cluster is now older than the snapshot.
    with pytest.raises(sr.AlreadyExists, match="neither saved"):
        create("replay", "first", exist_ok=True)


def test_bad_snapshots_are_refused(nodes, buffer, tmp_path):
    def restore(schema=SCHEMA):
        stepring.ray.create("bad", schema, 200, lanes=2, restore=tmp_path, resource="a")

    (tmp_path / "notes.txt").touch()
    with pytest.raises(sr.FormatError, match=r"no cluster\.json"):
        restore()
    buffer.save(tmp_path)
    files = sorted(tmp_path.rglob("*"))
    with pytest.raises(sr.Error, match="nothing was saved"):
        buffer.save(tmp_path, compression="unheard of")
    assert sorted(tmp_path.rglob("*")) == files
    with pytest.raises(sr.SchemaError):
        restore(sr.Schema(sr.Field(3, "float32"), sr.Field((), "int64")))
    next(tmp_path.glob("*/*.h5")).unlink()
    with pytest.raises(sr.NotFound, match="must be whole"):
        restore()
    outside = {"version": 1, "shards": [{"number": 1, "file": "../x.h5", "steps": 1}]}
    for text in ("{", "[]", json.dumps(outside)):
        (tmp_path / "cluster.json").write_text(text)
        with pytest.raises(sr.FormatError, match="damaged"):
            restore()
    assert len(nodes.segments()) == 3


def test_a_buffer_outlives_its_job_and_removal_is_an_error_for_its_users(nodes, buffer, tmp_path):
    job = (
        "import ray, stepring as sr, stepring.ray\n"
        f"ray.init(address={nodes.cluster.address!r})\n"
        "schema = sr.Schema.table({'x': sr.Field((), 'int64')})\n"
        f"buffer = sr.ray.create('kept', schema, 10, restore={str(tmp_path / 'none')!r})\n"
        "buffer.writer().add({'x': 5})\n"
    )
    subprocess.run([sys.executable, "-c", job], check=True, timeout=100)
    kept = stepring.ray.attach("kept")
    handle, sampler = pickle.dumps(kept), kept.sampler()
    assert sampler.sample(1).x.tolist() == pickle.loads(handle).read().x.tolist() == [5]
    stepring.ray.remove("kept")
    assert len(nodes.segments()) == 3
    with pytest.raises(sr.NotFound, match="was removed"):
        sampler.sample(1)
    with pytest.raises(sr.NotFound):
        pickle.loads(handle).writer()


def test_a_silent_shard_is_left_out_until_it_answers(nodes):
    with stepring.ray.create("hasty", SCHEMA, 200, patience=3) as buffer:
        sampler = fill(nodes, buffer).sampler()
        rows = buffer.read()
        with stopped(pid_of(actor_on(nodes, "a", "hasty"))):
            with pytest.warns(RuntimeWarning, match="has not answered for 3 s"):
                assert nodes_drawn(sampler) == {1, 3}
            assert nodes_drawn(sampler) == {1, 3}
            buffer.update_priorities(rows.id, np.full(60, 7.0))
            notes = {"note": np.ones((60, 2), int)}
            for call in (buffer.read, buffer.clear, lambda: buffer.update(rows.id, notes)):
                with pytest.raises(sr.Timeout, match="nothing was done"):
                    call()
        eventually(lambda: nodes_drawn(sampler) == {1, 2, 3})
        rows = buffer.read()
        assert rows.priority == pytest.approx([7] * 60) and not rows.note.any()


def test_a_node_joins_and_dies_while_a_learner_samples(nodes, buffer):
    before = contents(buffer, "id")
    sampler = buffer.sampler(order=sr.Prioritized(0, 1), seed=0)
    batches = sampler.batches(500)
    next(batches)
    nodes.add("late")
    # An actor there would keep the autoscaler from removing it.
    time.sleep(2)
    assert len(ray.util.list_named_actors(all_namespaces=True)) == 4
    nodes.run("late", write, buffer, 4000, [40])
    assert len(nodes.segments("late")) == 1
    batch = eventually(lambda: (batch := sampler.sample(5000)).obs.max() >= 4000 and batch)
    assert_drawn_as(batch.obs // 1000, [1, 2, 3, 4], [1, 1, 1, 2])

    with pytest.warns(RuntimeWarning, match="shard 4 .* is lost.*going on without its rows"):
        nodes.kill("late")
        eventually(lambda: nodes_drawn(sampler) == {1, 2, 3})
    drawn = sr.Batch.cat(itertools.islice(batches, 65, 100))
    batches.close()
    assert_drawn_as(drawn.obs, before["obs"])
    assert drawn.probability == pytest.approx(1 / 60)
    assert sampler.update_priorities(batch.id, batch.obs) == (batch.obs < 4000).sum()
    assert contents(buffer, "id") == before
    with pytest.raises(KeyError, match="gone"):
        buffer.get(batch.id)
    eventually(lambda: not nodes.segments("late"))


def test_stopping_ray_removes_the_segments_even_if_every_process_is_signalled(nodes, buffer):
    assert len(nodes.segments()) == 3
    for segment in nodes.segments():
        [janitor] = [
            int(path.parent.name)
            for path in Path("/proc").glob("[0-9]*/cmdline")
            if path.exists() and bytes(segment) in path.read_bytes()
        ]
        os.kill(janitor, signal.SIGTERM)
    assert len(buffer.read()) == 60 and len(nodes.segments()) == 3
    nodes.stop()
    eventually(lambda: not nodes.segments())
