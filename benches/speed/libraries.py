"""The other buffers. A class has a method for each operation that its library offers.

Inputs are put in each library's own container beforehand, so that it is not charged for that.
Where a library has several ways to do a thing, the method gives all, and the fastest counts.
"""

from functools import cached_property, partial

import numpy as np

from workloads import (
    ALPHA,
    BETA,
    BLOCK,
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


def renamed(steps: dict, **names: str) -> dict:
    return {names.get(key, key): value for key, value in steps.items()}


class Library:
    def __init__(self, w: Workload) -> None:
        self.w = w

    @cached_property
    def buffer(self):
        return self.build()

    def sample(self):
        return partial(self.buffer.sample, self.w.batch)


def cpprb_layout(steps: dict) -> dict:
    return {k: {"shape": v.shape[1:] or 1, "dtype": v.dtype} for k, v in steps.items()}


class Cpprb(Library):
    def steps(self, count):
        steps = renamed(self.w.steps(np.arange(count)), terminated="done")
        if self.w.is_atari:
            # It shares frames only between stacks on the last axis.
            steps |= {key: np.moveaxis(steps[key], 1, -1).copy() for key in ("obs", "next_obs")}
        return steps

    def build(self, kind="ReplayBuffer", **options):
        import cpprb

        episode = self.steps(EPISODE)
        layout = cpprb_layout(episode)
        if self.w.is_atari:
            del layout["next_obs"]
            options |= {"next_of": "obs", "stack_compress": "obs"}
        buffer = getattr(cpprb, kind)(self.w.capacity, layout, **options)
        for _ in range(0, self.w.capacity, EPISODE):
            buffer.add(**episode)
            buffer.on_episode_end()
        return buffer

    def prioritized(self):
        buffer, n = self.build("PrioritizedReplayBuffer", alpha=ALPHA), self.w.batch
        buffer.update_priorities(np.arange(self.w.capacity), priorities(self.w.capacity))
        errors = priorities(n)
        return lambda: buffer.update_priorities(buffer.sample(n, BETA)["indexes"], errors)

    def n_step(self):
        """It sums the rewards as they are added, which is not timed."""
        summing = {"size": N_STEP, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        return partial(self.build(Nstep=summing).sample, self.w.batch)

    def step(self):
        return partial(self.buffer.add, **self.steps(1))

    def vector_step(self):
        return partial(self.buffer.add, **self.steps(ENVS))


class Tianshou(Library):
    rename = staticmethod(partial(renamed, action="act", reward="rew", next_obs="obs_next"))

    def batch(self, numbers):
        from tianshou.data import Batch

        return Batch(self.rename(self.w.steps(numbers)))

    def build(self, kind="ReplayBuffer", **options):
        from tianshou import data

        if self.w.is_atari:
            options |= {"stack_num": STACK, "save_only_last_obs": True, "ignore_obs_next": True}
        buffer = getattr(data, kind)(self.w.capacity, **options)
        # A first row allocates the columns. A million more, one at a time, would take a minute.
        buffer.add(self.batch(np.arange(1)), [0])
        for key, block in self.rename(self.w.stored | {"done": self.w.block["terminated"]}).items():
            fill(getattr(buffer, key), block)
        if "buffer_num" not in options:
            buffer._size = self.w.capacity
        return buffer

    def prioritized(self):
        buffer, n = self.build("PrioritizedReplayBuffer", alpha=ALPHA, beta=BETA), self.w.batch
        buffer.update_weight(np.arange(self.w.capacity), priorities(self.w.capacity))
        errors = priorities(n)
        return lambda: buffer.update_weight(buffer.sample(n)[1], errors)

    def n_step(self):
        import torch
        from tianshou.algorithm import Algorithm

        buffer, values = self.buffer, torch.zeros(self.w.batch)

        def value_of_successors(_, rows):
            buffer.get(rows, "obs_next")
            return values

        def returns():
            batch, rows = buffer.sample(self.w.batch)
            Algorithm.compute_nstep_return(batch, buffer, rows, value_of_successors, GAMMA, N_STEP)

        return returns

    def sequences(self):
        buffer = self.build()
        buffer.set_array_at_key(np.arange(self.w.capacity), "row")
        columns = [getattr(buffer, key) for key in self.rename(self.w.block)]

        def windows():
            rows = buffer.get(buffer.sample_indices(SEQUENCES), "row", stack_num=LENGTH)
            return [column[rows] for column in columns]

        return windows

    def step(self):
        return partial(self.buffer.add, self.batch(0))

    def vector_step(self):
        buffer, envs = self.build("VectorReplayBuffer", buffer_num=ENVS), np.arange(ENVS)
        return partial(buffer.add, self.batch(envs), envs)


class Sb3(Library):
    def build(self, kind="ReplayBuffer", envs=1):
        from gymnasium.spaces import Box, Discrete
        from stable_baselines3.common import buffers

        w = self.w
        if w.is_atari:
            spaces = Box(0, 255, (STACK, *w.obs_shape), np.uint8), Discrete(BLOCK)
        else:
            spaces = Box(-np.inf, np.inf, w.obs_shape), Box(-np.inf, np.inf, (w.action_size,))
        thrifty = {"optimize_memory_usage": True, "handle_timeout_termination": False}
        buffer = getattr(buffers, kind)(
            w.capacity, *spaces, "cpu", envs, **(thrifty if w.is_atari else {})
        )
        names = "observations", "actions", "rewards", "next_observations", "dones", "timeouts"
        for name, block in zip(names, w.steps(np.arange(EPISODE)).values(), strict=True):
            if hasattr(buffer, name):
                fill(getattr(buffer, name), block)
        buffer.full = True
        return buffer

    def n_step(self):
        return partial(self.build("NStepReplayBuffer").sample, self.w.batch)

    def step(self, envs=1):
        obs, action, reward, next_obs, done, _ = self.w.steps(np.arange(envs)).values()
        return partial(self.build(envs=envs).add, obs, next_obs, action, reward, done, [{}] * envs)

    def vector_step(self):
        return self.step(ENVS)


def tensordict(steps: dict):
    import torch
    from tensordict import TensorDict

    tensors = {key: torch.as_tensor(value) for key, value in steps.items()}
    return TensorDict(tensors, tensors["reward"].shape)


class Torchrl(Library):
    CONTAINERS = (tensordict, lambda steps: dict(tensordict(steps)))

    def build(self, container=tensordict, **options):
        from torchrl.data import LazyTensorStorage, ReplayBuffer

        storage = LazyTensorStorage(self.w.capacity, compilable=True)
        buffer = ReplayBuffer(storage=storage, compilable=True, **options)
        for _ in range(0, self.w.capacity, BLOCK):
            buffer.extend(container(self.w.stored))
        return buffer

    def windows(self, count, length):
        from torchrl.data import SliceSampler
        from torchrl.data.replay_buffers import Sequence

        slices = SliceSampler(
            slice_len=length, end_key="terminated", truncated_key=None, cache_values=True
        )
        yield partial(self.build(sampler=slices).sample, count * length)
        yield partial(self.build(sample_unit=Sequence(length, done_key="terminated")).sample, count)

    def sample(self):
        if self.w.is_atari:
            # Five frames in a row, from which the learner would still have to cut two stacks.
            return self.windows(self.w.batch, STACK + 1)
        return (partial(self.build(it).sample, self.w.batch) for it in self.CONTAINERS)

    def prioritized(self):
        import torch
        from torchrl.data import PrioritizedSampler

        size, n = self.w.capacity, self.w.batch
        errors = torch.as_tensor(priorities(n))

        def draw_and_update(buffer):
            buffer.update_priority(buffer.sample(n, return_info=True)[1]["index"], errors)

        for container in self.CONTAINERS:
            buffer = self.build(container, sampler=PrioritizedSampler(size, ALPHA, BETA))
            buffer.update_priority(torch.arange(size), torch.as_tensor(priorities(size)))
            yield partial(draw_and_update, buffer)

    def sequences(self):
        return self.windows(SEQUENCES, LENGTH)

    def step(self):
        return (partial(self.build(it).add, it(self.w.steps(0))) for it in self.CONTAINERS)

    def vector_step(self):
        steps = self.w.steps(np.arange(ENVS))
        return (partial(self.build(it).extend, it(steps)) for it in self.CONTAINERS)


class Flashbax:
    """Compiled, with its state donated, and with each call's result waited for."""

    def __init__(self, w: Workload) -> None:
        import jax

        jax.config.update("jax_cpu_enable_async_dispatch", False)
        self.w, self.jax = w, jax

    def build(self, count, length, envs=1, kind="make_trajectory_buffer"):
        import flashbax

        size = {"max_length_time_axis": self.w.capacity // envs}
        buffer = getattr(flashbax, kind)(envs, count, length, 1, length, **size)
        state = buffer.init({key: column[0] for key, column in self.w.stored.items()})
        add, block = self.jax.jit(buffer.add, donate_argnums=0), self.by_env(envs, BLOCK)
        for _ in range(0, self.w.capacity, BLOCK):
            state = add(state, block)
        return buffer, state

    def by_env(self, envs, count):
        return {k: v[:count].reshape(envs, -1, *v.shape[1:]) for k, v in self.w.stored.items()}

    def drawing(self, buffer, state, then=lambda state, batch: state):
        random = self.jax.random
        key = random.PRNGKey(0)

        @self.jax.jit
        def compiled(state, key):
            key, once = random.split(key)
            return key, buffer.sample(state, once)

        def draw():
            nonlocal key, state
            key, batch = compiled(state, key)
            state = then(state, batch)
            batch.experience["obs"].block_until_ready()

        return draw

    def sample(self):
        return self.drawing(*self.build(self.w.batch, STACK + 1 if self.w.is_atari else 1))

    def prioritized(self):
        buffer, state = self.build(self.w.batch, 1, kind="make_prioritised_trajectory_buffer")
        update = self.jax.jit(buffer.set_priorities, donate_argnums=0)
        errors = priorities(self.w.batch)
        return self.drawing(
            buffer, state, lambda state, batch: update(state, batch.indices, errors)
        )

    def n_step(self):
        """Windows of three steps, whose rewards the learner would still have to sum."""
        return self.drawing(*self.build(self.w.batch, N_STEP))

    def sequences(self):
        return self.drawing(*self.build(SEQUENCES, LENGTH))

    def step(self, envs=1):
        buffer, state = self.build(1, 1, envs)
        add, steps = self.jax.jit(buffer.add, donate_argnums=0), self.by_env(envs, envs)

        def write():
            nonlocal state
            state = add(state, steps)
            state.current_index.block_until_ready()

        return write

    def vector_step(self):
        return self.step(ENVS)
