"""The GRPO example, as a user runs it."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import stepring as sr

EXAMPLE = Path(__file__).parents[2] / "examples" / "grpo.py"


def until(condition):
    while not condition():
        time.sleep(0.05)


@pytest.mark.timeout(600)
def test_it_outlives_a_generator_and_learns():
    command = [sys.executable, EXAMPLE, "--goal=2", "--updates=1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            queue = sr.attach("grpo", timeout=300)

            def lane():
                return queue.stats()["lanes"][0]

            until(lambda: lane()["steps_written"])
            victim = lane()["writer_pid"]
            os.kill(victim, signal.SIGKILL)
            until(lambda: lane()["writer_pid"] not in (None, victim))
            written = lane()["steps_written"]
            until(lambda: lane()["steps_written"] > written + queue.capacity)

            reports = (re.search(r"reward ([\d.]+)", line) for line in trainer.stdout)
            rewards = (float(report[1]) for report in reports if report)
            assert next(rewards) < 0.3 and any(reward > 0.7 for reward in rewards)
            trainer.send_signal(signal.SIGINT)
            assert trainer.wait() == 0
        finally:
            trainer.kill()
    assert sr.list_buffers() == []


def test_a_hugging_face_model_chooses_by_its_own_logits(tmp_path):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(EXAMPLE))
    vocabulary = {text: at for at, text in enumerate(["<|endoftext|>", *example["SYMBOLS"][::-1]])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=14, n_embd=8, n_layer=1, n_head=1)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path)

    ours, symbols = example["Pretrained"](tmp_path).eval(), torch.tensor([[7, 10, 3, 11]])
    logits = theirs(13 - symbols).logits[..., 1:].flip(-1)
    torch.testing.assert_close(ours(symbols), logits.log_softmax(-1))
