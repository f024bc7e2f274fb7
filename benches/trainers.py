"""SB3's and Tianshou's training loops, on their own buffers and on stepring's.

    python benches/trainers.py [--rounds N] [CASE ...]

The two loops of a case take short turns in one process, so that a machine's drift hits both. Rates
are from the median turn, and the ratio is the median over pairs of turns.
"""

import argparse
import statistics
import time
import warnings
from functools import partial

import ale_py
import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from tianshou import algorithm, data
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import stepring.sb3
import stepring.tianshou

SIZE = 100_000
gym.register_envs(ale_py)


def breakout():
    return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", seed=0), 4)


def sb3_model(kind, make_env, ours, n_steps=1, **options):
    if ours:
        options["replay_buffer_class"] = stepring.sb3.ReplayBuffer
        options["replay_buffer_kwargs"] = {"n_steps": n_steps, "gamma": 0.99}
    else:
        options["n_steps"] = n_steps
    policy = "CnnPolicy" if make_env is breakout else "MlpPolicy"
    return kind(policy, make_env(), seed=0, device="cpu", **{"buffer_size": SIZE} | options)


def sb3_loop(kind, make_env, steps, ours, **options):
    model = sb3_model(kind, make_env, ours, **options)
    model.learn(model.learning_starts + steps)
    return steps, lambda: model.learn(steps, reset_num_timesteps=False)


def tianshou_loop(kind, ours, check_nans=True, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    buffer = getattr(stepring.tianshou if ours else data, kind)(SIZE, **options)
    if not check_nans:
        buffer.hasnull = lambda: False
    envs = DummyVectorEnv([lambda: gym.make("CartPole-v1")] * options.get("buffer_num", 1))
    envs.seed(0)
    policy = DiscreteQLearningPolicy(
        model=Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64]),
        action_space=envs.action_space[0],
        eps_training=0.1,
    )
    # Without learning both loops play episodes of the same lengths, at the same cost an update.
    optim = AdamOptimizerFactory(lr=0)
    dqn = algorithm.DQN(policy=policy, optim=optim, n_step_return_horizon=3, target_update_freq=320)
    collector = data.Collector(dqn, envs, buffer, exploration_noise=True)
    collector.collect(n_step=2000, random=True, reset_before_collect=True)
    trainer = dqn.create_trainer(
        OffPolicyTrainerParams(
            training_collector=collector,
            epoch_num_steps=100,
            collection_step_num_env_steps=10,
            update_step_num_gradient_steps_per_sample=0.1,
            verbose=False,
            show_progress=False,
        )
    )
    trainer.reset()
    trainer.execute_epoch()
    return 100, trainer.execute_epoch


cartpole, pendulum = (partial(make_vec_env, it, seed=0) for it in ("CartPole-v1", "Pendulum-v1"))
PRIORITIZED = {"buffer_num": 10, "alpha": 0.6, "beta": 0.4}
TIANSHOU = {
    "tianshou-plain": partial(tianshou_loop, "ReplayBuffer"),
    "tianshou-vector": partial(tianshou_loop, "VectorReplayBuffer", buffer_num=10),
    "tianshou-prioritized": partial(tianshou_loop, "PrioritizedVectorReplayBuffer", **PRIORITIZED),
}
CASES = {
    "sb3-dqn": partial(sb3_loop, DQN, cartpole, 100),
    "sb3-dqn-3-step": partial(sb3_loop, DQN, cartpole, 100, n_steps=3),
    "sb3-sac": partial(sb3_loop, SAC, pendulum, 4),
    "sb3-atari": partial(sb3_loop, DQN, breakout, 4, buffer_size=10_000),
    **TIANSHOU,
    # Tianshou's trainer reads its whole buffer for NaNs after each collection. These leave it out.
    **{f"{name}-unchecked": partial(it, check_nans=False) for name, it in TIANSHOU.items()},
}


def compare(name, rounds):
    (steps, theirs), (_, ours) = CASES[name](False), CASES[name](True)
    seconds = {theirs: [], ours: []}
    for turn in range(rounds):
        for loop in (theirs, ours) if turn % 2 else (ours, theirs):
            start = time.perf_counter()
            loop()
            seconds[loop].append(time.perf_counter() - start)
    rates = " | ".join(f"{steps / statistics.median(it):,.0f}" for it in seconds.values())
    ratio = statistics.median(np.divide(seconds[theirs], seconds[ours]))
    print(f"| {name} | {rates} | {ratio:.2f} |", flush=True)


def atari_memory():
    """SB3's arrays are not touched, so they take no memory here; a full buffer uses them all."""
    model = sb3_model(DQN, breakout, ours=True).learn(4)
    arguments = (SIZE, model.observation_space, model.action_space)
    ours = model.replay_buffer.buffer.nbytes
    print(f"\nBreakout, {SIZE:,} steps: stepring {ours / 1e6:,.0f} MB")
    lean = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    for label, options in [("SB3", {}), ("SB3 with optimize_memory_usage", lean)]:
        arrays = vars(buffers.ReplayBuffer(*arguments, **options)).values()
        theirs = sum(it.nbytes for it in arrays if isinstance(it, np.ndarray))
        print(f"{label}: {theirs / 1e6:,.0f} MB, of which stepring takes {ours / theirs:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "memory"], help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This system does not have apparently enough memory")
    print("| case | own buffer, steps/s | stepring, steps/s | ratio |\n|---|---|---|---|")
    for name in arguments.cases:
        atari_memory() if name == "memory" else compare(name, arguments.rounds)


if __name__ == "__main__":
    main()
