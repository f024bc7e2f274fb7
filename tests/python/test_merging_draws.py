"""The core's merge of shards' draws and its draws from groups, without Ray or DI-engine."""

from collections import Counter

import numpy as np
import pytest

import stepring as sr
from stepring import _core


def test_a_shard_that_drew_too_few_rows_is_told_how_many_are_needed():
    supplies, draw = [(10, 10.0, None), (30, 30.0, None)], (4000, 1, True, 0)
    rows = [{"id": np.arange(4000)}, {"id": np.arange(0)}]
    needed, batch = _core.merge_shard_draws(supplies, rows, draw, None, False)
    assert batch is None and sum(needed) == 4000 and needed[1] == pytest.approx(3000, abs=120)
    rows[1] = {"id": 10_000 + np.arange(needed[1])}
    _, batch = _core.merge_shard_draws(supplies, rows, draw, None, False)
    assert sorted(batch.id) == [*range(needed[0]), *rows[1]["id"]]


def test_without_replacement_light_items_follow_a_heavy_one():
    supplies = [(2, 1e12, None), (1, 1e-6, None)]
    rows = [
        {"id": np.array([1, 2]), "probability": np.float32([1, 1e-18])},
        {"id": np.array([3]), "probability": np.float32([1])},
    ]
    orders = Counter(
        tuple(_core.merge_shard_draws(supplies, rows, (3, 1, False, seed), None, False)[1].id)
        for seed in range(400)
    )
    assert orders == pytest.approx({(1, 2, 3): 200, (1, 3, 2): 200}, abs=45)
    with pytest.raises(sr.NotEnoughData, match=r"4 items.* have 3"):
        _core.merge_shard_draws(supplies, rows, (4, 1, False, 0), None, False)


@pytest.mark.parametrize("n", [0, 1])
def test_no_shards_are_too_little_data(n):
    with pytest.raises(sr.NotEnoughData, match="0 shards"):
        _core.merge_shard_draws([], [], (n, 1, True, 0), None, False)


def test_the_last_slice_of_a_group_ends_with_it():
    labels = np.array([7, -1, 7, 7, -1, 7, 7, 3])
    drawn = _core.draw_from_groups(labels, None, (2, 2), (200, True, 0))
    assert {tuple(rows) for rows, _ in drawn} == {(0, 2), (3, 5), (5, 6), (1, 4)}
