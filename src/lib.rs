//! A replay buffer for reinforcement learning: lock-free columnar rings in shared memory.
