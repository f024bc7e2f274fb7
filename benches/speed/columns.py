"""What a careful user writes in NumPy: preallocated columns, and `take` into reused arrays."""

import itertools

import numpy as np

from workloads import (
    ALPHA,
    BETA,
    ENVS,
    EPISODE,
    GAMMA,
    LENGTH,
    N_STEP,
    SEQUENCES,
    STACK,
    Workload,
    fill,
    priorities,
)


class Numpy:
    def __init__(self, w: Workload) -> None:
        self.w, self.rng = w, np.random.default_rng()
        self.columns = {
            key: fill(np.empty((w.capacity, *block.shape[1:]), block.dtype), block)
            for key, block in w.stored.items()
        }

    def _rows(self, shape, margin=0):
        # Scaling floats is faster than `integers`.
        return (self.rng.random(shape) * (self.w.capacity - margin)).astype(np.intp)

    def _taker(self, keys, *shape):
        sources = [self.columns[key] for key in keys]
        outs = [np.empty(shape + source.shape[1:], source.dtype) for source in sources]
        pairs = list(zip(sources, outs, strict=True))

        def take(rows):
            for source, out in pairs:
                # The default mode would copy through a second array.
                source.take(rows, 0, out, "clip")
            return outs

        return take

    def sample(self):
        n = self.w.batch
        if not self.w.is_atari:
            take = self._taker(self.columns, n)
            return lambda: take(self._rows(n))
        rest = self._taker(self.columns.keys() - {"obs"}, n)
        obs, next_obs = (self._taker(["obs"], n, STACK) for _ in range(2))
        since_reset = np.arange(self.w.capacity, dtype=np.int32) % EPISODE
        back = np.arange(-1, STACK)[::-1]

        def stacks():
            rows = self._rows(n)
            frames = rows[:, None] - np.minimum(back, since_reset[rows, None])
            return rest(rows), obs(frames[:, :-1]), next_obs(frames[:, 1:])

        return stacks

    def prioritized(self):
        n, height = self.w.batch, (self.w.capacity - 1).bit_length()
        take, errors, sums = self._taker(self.columns, n), priorities(n), np.zeros(2 << height)

        def update(nodes, values):
            sums[nodes] = values**ALPHA
            for _ in range(height):
                both = sums.take(nodes) + sums.take(nodes ^ 1)
                nodes >>= 1
                sums[nodes] = both

        def draw_and_update():
            nodes, points = np.ones(n, np.intp), self.rng.random(n) * sums[1]
            for _ in range(height):
                nodes <<= 1
                left = sums.take(nodes)
                past = points > left
                points -= left * past
                nodes += past
            weights = sums.take(nodes) ** -BETA
            drawn = take(nodes - (1 << height)), weights / weights.max()
            update(nodes, errors)
            return drawn

        update(np.arange(self.w.capacity) + (1 << height), priorities(self.w.capacity))
        return draw_and_update

    def n_step(self):
        n, ahead = self.w.batch, np.arange(N_STEP)[:, None]
        first, last = self._taker(["obs", "action"], n), self._taker(["next_obs", "terminated"], n)
        outcomes = self._taker(["reward", "terminated", "truncated"], N_STEP, n)
        powers, counted = GAMMA ** np.arange(N_STEP + 1), np.ones((N_STEP, n), bool)

        def returns():
            rows = self._rows(n, N_STEP)
            rewards, terminated, truncated = outcomes(rows + ahead)
            np.logical_and.accumulate(~(terminated | truncated)[:-1], out=counted[1:])
            reach = counted.sum(0)
            total = powers[:-1] @ (rewards * counted)
            return first(rows), last(rows + reach - 1), total, powers[reach]

        return returns

    def sequences(self):
        take, ahead = self._taker(self.columns, SEQUENCES, LENGTH), np.arange(LENGTH)
        return lambda: take(self._rows((SEQUENCES, 1), LENGTH) + ahead)

    def step(self):
        return self._writing(self.w.steps(0), range(self.w.capacity))

    def vector_step(self):
        places = [slice(row, row + ENVS) for row in range(0, self.w.capacity, ENVS)]
        return self._writing(self.w.steps(np.arange(ENVS)), places)

    def _writing(self, values, places):
        pairs = [(self.columns[key], value) for key, value in values.items()]
        places = itertools.cycle(places)

        def write():
            place = next(places)
            for column, value in pairs:
                column[place] = value

        return write
