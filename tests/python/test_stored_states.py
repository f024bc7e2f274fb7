"""The sampler states of the first release load, and go on where they were, in every release.

Running this file with that release wrote them. They must never change.
"""

import json
from pathlib import Path

import pytest

import stepring as sr

STORED = Path(__file__).parent.parent / "stored" / "v1"
SAMPLERS = {
    "uniform": {},
    "uniform once": {"order": sr.Uniform(replace=False)},
    "uniform with uses": {"max_uses": 100},
    "prioritized": {"order": sr.Prioritized()},
    "fifo": {"order": sr.Fifo()},
    "fifo of one lane": {"order": sr.Fifo(), "lanes": [0]},
    "fifo of sequences": {"unit": sr.Sequences(2), "order": sr.Fifo()},
    "epochs": {"order": sr.Epochs()},
    "epochs in order": {"order": sr.Epochs(shuffle=False)},
    "epochs with uses": {"order": sr.Epochs(), "max_uses": 100},
    "epochs of sequences": {"unit": sr.Sequences(2, stride=2, pad=True), "order": sr.Epochs()},
    "staleness": {"max_staleness": 20, "version_key": "action"},
}

pytestmark = pytest.mark.filterwarnings("ignore:.*overwritten")


def new_sampler(name):
    return sr.load(STORED / "snapshot.h5").sampler(**SAMPLERS[name])


def what_follows(sampler):
    ids = [sampler.sample(1).id.tolist() for _ in range(4)]
    return [ids, sampler.beta, sampler.epoch, sampler.missed, sampler.policy_version]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_state_goes_on_where_it_was(name):
    state, expected = json.loads((STORED / "sampler_states.json").read_text())[name]
    sampler = new_sampler(name)
    sampler.load_state_dict(state)
    assert what_follows(sampler) == expected


def make_state(name):
    sampler = new_sampler(name)
    if sampler.beta is not None:
        sampler.beta = 0.75
    sampler.sample(2)
    return sampler.state_dict(), what_follows(sampler)


if __name__ == "__main__":
    states = {name: make_state(name) for name in SAMPLERS}
    (STORED / "sampler_states.json").write_text(json.dumps(states) + "\n")
