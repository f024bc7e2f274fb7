"""The calls that a trainer makes, on its library's own buffer and on stepring's adapter.

    python benches/adapters.py [sb3] [tianshou] [torchrl] [--case PATTERN] [--turns N]
    .venv-ding/bin/python benches/adapters.py ding

DI-engine needs the environment that `scripts/ding-env .venv-ding` makes. Each buffer is full, and
has a process of its own. The processes take short turns, and a figure is the median time of a call.
"""

import argparse
import functools
import importlib
import itertools
import logging
import os
import re
import statistics
import warnings
from dataclasses import dataclass

import numpy as np
import torch
from speed.timing import Contest, figure, rounds

import stepring as sr

EPISODE_STEPS, TURN_SECONDS = 200, 0.02
PRIORITIES = {"alpha": 0.6, "beta": 0.4}


@dataclass(frozen=True)
class Case:
    frames: bool = False
    envs: int = 1
    prioritized: bool = False
    n_steps: int = 1
    large: bool = False
    windows: bool = False

    @property
    def size(self):
        return (4_000 if self.frames else 20_000) * (5 if self.large else 1)

    @property
    def batch(self):
        return 32 if self.frames else 256

    def __str__(self):
        words = ["frames" if self.frames else "vectors"]
        words += [f"{self.envs} envs"] * (self.envs > 1) + ["prioritized"] * self.prioritized
        words += [f"{self.size:,} steps"] * self.large + ["64 windows of 40"] * self.windows
        return ", ".join(words + [f"{self.n_steps}-step returns"] * (self.n_steps > 1))

    def episode(self):
        """One episode of every env, as columns with time first and envs second."""
        random, lead = np.random.default_rng(0), (EPISODE_STEPS, self.envs)
        if self.frames:
            frames = random.integers(1, 256, (EPISODE_STEPS + 4, self.envs, 84, 84), np.uint8)
            frames[:3] = 0
            obs = np.stack([frames[at : at + EPISODE_STEPS + 1] for at in range(4)], axis=2)
            action = random.integers(0, 4, lead)
        else:
            obs = random.random((EPISODE_STEPS + 1, self.envs, 17), np.float32)
            action = random.random((*lead, 6), np.float32)
        done = np.zeros(lead, bool)
        done[-1] = True
        reward = random.random(lead, np.float32)
        return {
            "obs": obs[:-1],
            "next_obs": obs[1:],
            "action": action,
            "reward": reward,
            "done": done,
        }

    def steps(self):
        columns = self.episode()
        return [{key: it[at] for key, it in columns.items()} for at in range(EPISODE_STEPS)]


def filling(write, items, count):
    """A call that writes the next of `items`, round and round. It has been made `count` times."""
    upcoming = itertools.cycle(items)
    for item in itertools.islice(upcoming, count):
        write(item)
    return lambda: write(next(upcoming))


def sb3_calls(case, ours):
    from gymnasium import spaces
    from stable_baselines3.common import buffers

    import stepring.sb3

    kind = buffers.NStepReplayBuffer if case.n_steps > 1 else buffers.ReplayBuffer
    options = {"n_steps": case.n_steps, "gamma": 0.99} if case.n_steps > 1 else {}
    seen = spaces.Box(0, 255, (4, 84, 84), np.uint8) if case.frames else spaces.Box(0, 1, (17,))
    actions = spaces.Discrete(4) if case.frames else spaces.Box(0, 1, (6,))
    kind = stepring.sb3.ReplayBuffer if ours else kind
    buffer = kind(case.size, seen, actions, "cpu", case.envs, **options)
    steps = [(*step.values(), [{}] * case.envs) for step in case.steps()]
    add = filling(lambda step: buffer.add(*step), steps, case.size // case.envs)
    return {"add": add, "sample": lambda: buffer.sample(case.batch)}


def tianshou_calls(case, ours):
    from tianshou import data
    from tianshou.algorithm import Algorithm

    import stepring.tianshou

    library, options = stepring.tianshou if ours else data, {}
    if case.frames:
        options = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True}
    if case.prioritized:
        buffer = library.PrioritizedVectorReplayBuffer(case.size, case.envs, **PRIORITIES)
    elif case.envs > 1:
        buffer = library.VectorReplayBuffer(case.size, case.envs, **options)
    else:
        buffer = library.ReplayBuffer(case.size, **options)
    envs = np.arange(case.envs)
    steps = [
        data.Batch(
            obs=it["obs"],
            act=it["action"],
            rew=it["reward"].astype(float),
            terminated=it["done"],
            truncated=np.zeros(case.envs, bool),
            obs_next=it["next_obs"],
            info={"env_id": envs},
            policy={},
        )
        for it in case.steps()
    ]
    add = filling(lambda step: buffer.add(step, envs), steps, case.size // case.envs)
    batch, slots = buffer.sample(case.batch)
    errors = torch.rand(case.batch)

    def target(buffer, slots):
        return torch.zeros(len(buffer[slots].obs_next), 1)

    return {
        "add": add,
        "sample": lambda: buffer.sample(case.batch),
        "3-step returns": lambda: Algorithm.compute_nstep_return(
            batch, buffer, slots, target, n_step=3
        ),
        "update": lambda: buffer.update_weight(slots, errors),
    }


def torchrl_calls(case, ours):
    from tensordict import TensorDict
    from torchrl import data

    import stepring.torchrl

    options = {"batch_size": case.batch} | (PRIORITIES if case.prioritized else {})
    kind = data.TensorDictReplayBuffer
    kind = data.TensorDictPrioritizedReplayBuffer if case.prioritized else kind
    if ours:
        buffer = stepring.torchrl.ReplayBuffer(case.size, **options)
    else:
        buffer = kind(storage=data.LazyTensorStorage(case.size), **options)
    columns = {key: torch.tensor(it).transpose(0, 1) for key, it in case.episode().items()}
    done = columns["done"][..., None]
    flags = dict.fromkeys(("done", "terminated", "truncated"), torch.zeros_like(done))
    after = {"observation": columns["next_obs"], "reward": columns["reward"][..., None]}
    episode = TensorDict(
        {
            "observation": columns["obs"],
            "action": columns["action"],
            "collector": {"traj_ids": torch.zeros(done.shape[:2], dtype=torch.int64)},
            "next": after | flags | {"done": done, "terminated": done},
            **flags,
        },
        done.shape[:2],
    )

    @functools.cache
    def pieces(steps):
        # TorchRL's storage takes flat steps. Flattening them is left out of its time.
        shaped = [it if ours else it.reshape(-1) for it in episode.split(steps, 1)]
        return itertools.cycle([it.apply(torch.Tensor.contiguous) for it in shaped])

    def extend(steps):
        buffer.extend(next(pieces(steps)))

    while len(buffer) < case.size:
        extend(10)
    sample = buffer.sample().set("td_error", torch.rand(case.batch))
    return {
        "extend by 1 step": lambda: extend(1),
        "extend by 10 steps": lambda: extend(10),
        "extend by 100 steps": lambda: extend(100),
        "sample": buffer.sample,
        "update": lambda: buffer.update_tensordict_priority(sample),
    }


def ding_records(case):
    """Treetensors, as from DI-engine's collector. DequeBuffer keeps them, so each is a copy."""
    import treetensor.torch as ttorch
    from treevalue.tree.common import TreeStorage

    steps = case.steps()
    for step in steps:
        unbatched = ["obs", "next_obs", "done"] + ([] if case.frames else ["action"])
        step |= {key: step[key][0] for key in unbatched}
        step |= dict.fromkeys(("collect_train_iter", "env_data_id"), np.zeros(1, np.int64))
    for step in itertools.islice(itertools.cycle(steps), case.size):
        tensors = {key: torch.from_numpy(np.array(it)) for key, it in step.items()}
        yield ttorch.Tensor(TreeStorage(tensors))


def ding_round(push, sample, update=None):
    """What DI-engine's pusher, fetcher and policy do for one gradient step and 8 env steps."""
    from ding.policy.common_utils import default_preprocess_learn

    def whole_round():
        for _ in range(8):
            push()
        records = sample()
        default_preprocess_learn([it.data for it in records])
        if update:
            update(records)

    return whole_round


def ding_calls(case, ours):
    from ding.data import DequeBuffer
    from ding.data.buffer.middleware import PriorityExperienceReplay

    import stepring.ding

    buffer = (stepring.ding.Buffer if ours else DequeBuffer)(case.size)
    if case.prioritized:
        buffer.use(PriorityExperienceReplay(buffer))
    if case.windows:
        for number, record in enumerate(ding_records(case)):
            buffer.push(record, {"env": number // EPISODE_STEPS})
        return {"sample": lambda: buffer.sample(64, groupby="env", unroll_len=40, replace=True)}
    push = filling(buffer.push, ding_records(case), case.size)
    sample = functools.partial(buffer.sample, case.batch)
    # The timed pushes would drop these records, so they are drawn when they are first needed.
    drawn = functools.cache(sample)

    def update(records):
        for it in records:
            it.meta["priority"] = 0.5
            buffer.update(index=it.index, data=None, meta=it.meta)

    return {
        "push": push,
        "sample": sample,
        "update": lambda: update(drawn()),
        "round": ding_round(push, sample, update if case.prioritized else None),
    }


def ding_bare_calls(case):
    """What any buffer that copies must do: check and write a record, and make a draw's objects."""
    import treetensor.torch as ttorch
    from ding.data.buffer import BufferedData
    from treevalue import TreeValue
    from treevalue.tree.common import TreeStorage

    first = next(ding_records(case))
    fields = {key: sr.Field(it.shape, it.numpy().dtype) for key, it in first.items()}
    form = [(it.dtype, it.shape) for it in first.values()]
    buffer = sr.create(None, sr.Schema.table(fields), case.size)
    writer = buffer.writer()

    def write(record):
        row = TreeValue._detach(record).detach()
        # A writer would convert another type, and the record must come back as it was.
        assert [(it.dtype, it.shape) for it in row.values()] == form
        return BufferedData(record, str(writer.add(row)), {})

    push = filling(write, ding_records(case), case.size)

    def tensors(column):
        if column.ndim == 1:
            return column.unbind()
        return column.flatten(0, 1).unsafe_split_with_sizes([column.shape[1]] * case.batch)

    def sample():
        batch, records = buffer.sample(case.batch), []
        members = [{} for _ in range(case.batch)]
        for key in fields:
            for row, tensor in zip(members, tensors(torch.from_numpy(batch[key])), strict=True):
                row[key] = tensor
        for storage in map(TreeStorage, members):
            TreeValue.__init__(tree := TreeValue.__new__(ttorch.Tensor, storage), storage)
            records.append(BufferedData(tree, "", {}))
        return records

    return {"push": push, "sample": sample, "round": ding_round(push, sample)}


CALLS = {"sb3": sb3_calls, "tianshou": tianshou_calls, "torchrl": torchrl_calls, "ding": ding_calls}
CASES = {
    "sb3": {
        Case(): ["add", "sample"],
        Case(envs=16): ["add"],
        Case(n_steps=3): ["sample"],
        Case(frames=True): ["add", "sample"],
    },
    "tianshou": {
        Case(): ["add", "sample", "3-step returns"],
        Case(envs=16): ["add", "sample", "3-step returns"],
        Case(envs=16, prioritized=True): ["add", "sample", "update"],
        Case(frames=True): ["add", "sample", "3-step returns"],
    },
    "torchrl": {
        Case(): ["extend by 1 step", "extend by 100 steps", "sample"],
        Case(envs=16): ["extend by 1 step", "extend by 100 steps"],
        Case(envs=1000): ["extend by 1 step", "extend by 10 steps"],
        Case(prioritized=True): ["extend by 100 steps", "sample", "update"],
        Case(frames=True): ["extend by 1 step", "extend by 100 steps", "sample"],
    },
    "ding": {
        Case(): ["push", "sample", "round"],
        Case(large=True): ["sample", "round"],
        Case(windows=True): ["sample"],
        Case(prioritized=True): ["push", "sample", "update", "round"],
        Case(frames=True): ["push", "sample", "round"],
    },
}


# Where the adapter is slower, a bare loop shows how much of its time is needed.
BARE = {
    ("ding", Case()): ding_bare_calls,
    ("ding", Case(frames=True)): ding_bare_calls,
}


@functools.lru_cache(maxsize=1)
def prepared(library, case, contender):
    if contender == "bare":
        return BARE[library, case](case)
    return CALLS[library](case, contender == "stepring")


def take_turn(library, case, contender, call):
    work = prepared(library, case, contender)[call]
    work()  # The first call may make its input, or compile.
    return rounds(work, None, TURN_SECONDS)


def compare(contest, library, case, call):
    """It takes the median, since the quickest rounds are those in which Python collects nothing."""
    taken = {it: [] for it in ["own", "stepring"] + ["bare"] * ((library, case) in BARE)}
    for _ in range(contest.turns):
        for contender, process in zip(taken, contest.processes, strict=False):
            taken[contender] += process.submit(take_turn, library, case, contender, call).result()
    times = {contender: statistics.median(each) for contender, each in taken.items()}
    figures = [figure(times[it]) if it in times else "" for it in ("own", "stepring", "bare")]
    ratio = f"{times['own'] / times['stepring']:.2f}"
    print("|", " | ".join([str(case), call, *figures, ratio]), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=["sb3", "tianshou", "torchrl"])
    parser.add_argument("--case", default="", help="only the cases whose name matches this pattern")
    parser.add_argument("--turns", type=int, default=10)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    # The cores of a virtual machine can differ in speed, so all turns are taken on one.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for library in arguments.libraries:
        # The processes then inherit the imports.
        importlib.import_module(f"stepring.{library}")
        print(
            f"\n| {library} | call | own buffer, µs | stepring, µs | bare loop, µs | speed ratio |"
        )
        print("|---|---|---|---|---|---|", flush=True)
        with Contest(3, "fork", arguments.turns) as contest:
            for case, calls in CASES[library].items():
                for call in calls if re.search(arguments.case, str(case)) else ():
                    compare(contest, library, case, call)


if __name__ == "__main__":
    main()
