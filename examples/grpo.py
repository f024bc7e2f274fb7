"""Asynchronous GRPO: generator processes feed a trainer through a queue, and get its weights back.

    pip install torch
    python examples/grpo.py

The model learns to answer "7*3=" with "777.", and a function checks each answer. It is a small
transformer, unless --model names a causal language model of Hugging Face:

    pip install transformers
    python examples/grpo.py --model distilbert/distilgpt2 --tokens 256

Watch the queue with `stepring top`. Kill a generator, and another takes its place.
"""

import argparse
import collections
import contextlib
import multiprocessing
import signal
import time

import numpy as np
import torch
from torch import nn

import stepring as sr

SYMBOLS = "0123456789*=."
PROMPT_LENGTH, MOST_REPEATS = 4, 4
LONGEST = PROMPT_LENGTH + MOST_REPEATS + 1
GROUP, CLIP, MAX_STALENESS, RECENT_UPDATES = 8, 0.2, 4, 10

ROLLOUT = sr.Schema.table(
    {
        "tokens": sr.Field((None,), "int64", max_length=LONGEST),
        # Of the answer's tokens, under the weights that generated them.
        "log_probs": sr.Field((None,), "float32", max_length=LONGEST),
        "score": sr.Field((), "float32"),
        "advantage": sr.Field((), "float32"),
        "policy_version": sr.Field((), "int64"),
        "fetch_seconds": sr.Field((), "float32"),
    }
)


def score(text):
    """The share of an answer's places that are right."""
    prompt, answer = text.split("=", 1)
    digit, repeats = prompt.split("*")
    wanted = digit * int(repeats) + "."
    return sum(a == b for a, b in zip(answer, wanted, strict=False)) / max(len(answer), len(wanted))


class SmallTransformer(nn.Module):
    learning_rate = 1e-3

    def __init__(self, width=64):
        super().__init__()
        self.symbols, self.places = nn.Embedding(len(SYMBOLS), width), nn.Embedding(LONGEST, width)
        layers = [
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0, batch_first=True) for _ in range(2)
        ]
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(width, len(SYMBOLS))

    def forward(self, tokens):
        hidden = self.symbols(tokens) + self.places.weight[: tokens.shape[1]]
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            hidden = layer(hidden, causal, is_causal=True)
        return self.head(hidden).log_softmax(-1)


class Pretrained(nn.Module):
    """Its choice is kept to the task's symbols, or a small model would never find a reward."""

    learning_rate = 2e-5

    def __init__(self, name):
        super().__init__()
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model = AutoModelForCausalLM.from_pretrained(name).float()
        encode = AutoTokenizer.from_pretrained(name).encode
        self.ids = torch.tensor([encode(it, add_special_tokens=False)[-1] for it in SYMBOLS])

    def forward(self, tokens):
        hidden = self.model.base_model(self.ids[tokens], use_cache=False).last_hidden_state
        head = self.model.get_output_embeddings()
        bias = None if head.bias is None else head.bias[self.ids]
        return nn.functional.linear(hidden, head.weight[self.ids], bias).log_softmax(-1)


def make_model(name):
    torch.set_num_threads(1)
    # With dropout, the trainer's probabilities would not be the generator's.
    return (Pretrained(name) if name else SmallTransformer()).eval()


@torch.no_grad()
def roll_out(model, prompts):
    """A group of answers to each prompt, as rows of the queue."""
    tokens = torch.tensor([[SYMBOLS.index(it) for it in prompt] for prompt in prompts])
    tokens, log_probs = tokens.repeat_interleave(GROUP, 0), []
    while tokens.shape[1] < LONGEST:
        choices = model(tokens)[:, -1]
        chosen = torch.multinomial(choices.exp(), 1)
        log_probs.append(choices.gather(1, chosen))
        tokens = torch.cat([tokens, chosen], 1)
    texts = ["".join(SYMBOLS[it] for it in row) for row in tokens.tolist()]
    lengths = [text.find(".") + 1 or LONGEST for text in texts]
    scores = np.reshape([score(it[:n]) for it, n in zip(texts, lengths, strict=True)], (-1, GROUP))
    advantages = (scores - scores.mean(1, keepdims=True)) / (scores.std(1, keepdims=True) + 1e-4)
    answers = zip(torch.cat(log_probs, 1).numpy(), lengths, strict=True)
    return {
        "tokens": [row[:n] for row, n in zip(tokens.numpy(), lengths, strict=True)],
        "log_probs": [row[: n - PROMPT_LENGTH] for row, n in answers],
        "score": scores.ravel(),
        "advantage": advantages.ravel(),
    }


def generate(options, groups):
    """Answer prompts with the newest weights, until the trainer is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    model, random = make_model(options.model), np.random.default_rng()
    torch.seed()
    with contextlib.suppress(sr.Closed, sr.NotFound):
        weights = sr.Weights(f"{options.name}-weights")
        writer = sr.attach(options.name).writer()
        while True:
            began = time.perf_counter()
            if (state := weights.fetch()) is not None:
                model.load_state_dict(state)
                seconds = time.perf_counter() - began
            tasks = random.integers([0, 1], [10, MOST_REPEATS + 1], (groups, 2))
            rows = roll_out(model, [f"{digit}*{repeats}=" for digit, repeats in tasks])
            rows["policy_version"] = np.full(groups * GROUP, weights.version)
            rows["fetch_seconds"] = np.full(groups * GROUP, seconds)
            # This waits while the lane is full of rollouts that the trainer has yet to take.
            writer.extend(rows)


class Generators:
    def __init__(self, options, groups):
        self.arguments = options, groups
        self.processes = [self.start() for _ in range(options.generators)]

    def start(self):
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=generate, args=self.arguments, daemon=True)
        process.start()
        return process

    def replace_killed(self):
        for at, process in enumerate(self.processes):
            if process.exitcode is None:
                continue
            if process.exitcode >= 0:
                raise SystemExit("a generator has failed")
            print(f"generator {process.pid} was killed: starting another", flush=True)
            self.processes[at] = self.start()


def update(model, optimizer, batch):
    """One step on the clipped objective, averaged over the tokens of the answers."""
    tokens, old = batch.tokens.padded(), batch.log_probs
    log_probs = model(tokens[:, :-1]).gather(2, tokens[:, 1:, None])[:, PROMPT_LENGTH - 1 :, 0]
    is_answer = torch.arange(log_probs.shape[1]) < old.lengths[:, None]
    ratio = (log_probs[is_answer] - old.values).exp()
    advantage = batch.advantage.repeat_interleave(old.lengths)
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()


def train(options, model, queue, weights, generators):
    optimizer = torch.optim.Adam(model.parameters(), model.learning_rate, fused=True)
    sampler = queue.sampler(
        order=sr.Fifo(), max_total={"tokens": options.tokens}, max_staleness=MAX_STALENESS
    )
    recent, began = collections.deque(maxlen=RECENT_UPDATES), time.monotonic()
    while weights.version < options.updates:
        generators.replace_killed()
        try:
            batch = sampler.sample(queue.capacity, timeout=1).to_torch()
        except sr.Timeout:
            continue
        lag = weights.version - batch.policy_version.float().mean()
        update(model, optimizer, batch)
        publishing = time.perf_counter()
        weights.publish(model.state_dict())
        publish_seconds = time.perf_counter() - publishing
        sampler.policy_version = weights.version

        recent.append([batch.score.mean(), lag, publish_seconds, batch.fetch_seconds.mean()])
        if weights.version % RECENT_UPDATES == 0:
            reward, lag, publish, fetch = np.mean(recent, axis=0)
            print(
                f"{time.monotonic() - began:.0f} s, update {weights.version}: reward {reward:.2f}, "
                f"lag {lag:.1f}, weights {1e3 * publish:.1f} ms to publish and "
                f"{1e3 * fetch:.1f} ms to fetch and load",
                flush=True,
            )
            if reward >= options.goal:
                print("solved", flush=True)
                return


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", help="a causal language model's name on Hugging Face, or folder")
    parser.add_argument("--name", default="grpo", help="of the queue")
    parser.add_argument("--generators", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=1024, help="in the batch of one update")
    parser.add_argument("--goal", type=float, default=0.9, help="stop at this mean reward")
    parser.add_argument("--updates", type=int, default=2000, help="stop after so many")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights")
    options = parser.parse_args()

    torch.manual_seed(options.seed)
    model = make_model(options.model)
    # A generator's round fills its lane, and all lanes make about one batch. So the queue is short,
    # and few rollouts grow stale in it.
    groups = max(options.tokens // (options.generators * GROUP * (LONGEST - 2)), 1)
    capacity = options.generators * groups * GROUP
    # Both buffers are owned: however the trainer ends, they end too, and so do the generators.
    with (
        contextlib.suppress(KeyboardInterrupt),
        sr.create(
            options.name, ROLLOUT, capacity, options.generators, queue=True, owned=True
        ) as queue,
        sr.Weights(f"{options.name}-weights", model.state_dict()) as weights,
    ):
        train(options, model, queue, weights, Generators(options, groups))


if __name__ == "__main__":
    main()
