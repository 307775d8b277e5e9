"""The reproduce command, failing if one run's model is still in memory when the next loads its own."""

import weakref
from unittest.mock import patch

from canvasanneal import reproduce
from canvasanneal.evaluation.subject import Subject
from canvasanneal.training.preflight.checks import Setup

loaded = []


def watched(load):
    def checked(self):
        assert not any(weight() is not None for weight in loaded), "an earlier run's weights are still held"
        policy = load(self)
        loaded.extend(map(weakref.ref, policy.parameters()))
        return policy

    return checked


if __name__ == "__main__":
    with (
        patch.object(Subject, "load", watched(Subject.load)),
        patch.object(Setup, "load_policy", watched(Setup.load_policy)),
    ):
        reproduce.main()
    assert loaded
