"""Countdown with four numbers, which a small model seldom solves unaided."""

from canvasanneal.tasks.builtin.countdown import Countdown


class Countdown4(Countdown):
    name = "countdown4"
    numbers = 4
