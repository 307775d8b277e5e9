"""Tools and environments as one would write them for TRL. They note what is done in the row's `log` file."""

import asyncio
import os
import random
import sqlite3
import sys
import time
from pathlib import Path


class Counter:
    def reset(self, goal, log=None, **row):
        self.goal, self.total, self.log = goal, 0, log
        return f" Reach {goal}."

    def add(self, n: int) -> str:
        """Add to the total.

        Args:
            n: How much.
        """
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(f"{n}\n")
        if n == 9:
            raise ValueError("too much")
        self.total += n
        return "+" * self.total

    def get_reward(self):
        return 1 - abs(self.total - self.goal) / 16

    def _secret(self):
        raise SystemExit

    @property
    def unset(self):
        raise AssertionError("a property is no tool")


class Unruly(Counter):
    """Whatever is added, it does what its row says."""

    def reset(self, fault, **row):
        self.fault = fault
        return super().reset(**row)

    def add(self, n: int) -> str:
        """Add.

        Args:
            n: How much.
        """
        faults = {"hang": lambda: time.sleep(30), "crash": lambda: os._exit(3), "exit": sys.exit}
        return faults[self.fault]() if self.fault in faults else self.fault


class Ledger:
    """It draws its own problem, and holds what can be neither copied nor used on another thread."""

    def __init__(self):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("CREATE TABLE added (n)")

    def reset(self, **row):
        self.db.execute("DELETE FROM added")
        self.drawn = random.randrange(10**6)
        return f"Draw {self.drawn}"

    async def add(self, n: int) -> dict:
        """Add.

        Args:
            n: How much.
        """
        await asyncio.sleep(0)
        self.latest = n
        return {"added": n}

    def note(self, n: int) -> int:
        """Note.

        Args:
            n: How much.
        """
        return self.db.execute("INSERT INTO added VALUES (?)", [n]).lastrowid


def noted(environments, completions, prompts, **columns):
    for environment, messages, prompt in zip(environments, completions, prompts, strict=True):
        assert isinstance(environment, Ledger) and not hasattr(environment, "nothing")
        assert prompt[-1]["content"] == f"Draw {environment.drawn}"
        calls = [call["function"] for each in messages[:-1] for call in each.get("tool_calls", ())]
        stored = [n for (n,) in environment.db.execute("SELECT n FROM added")]
        assert stored == [call["arguments"]["n"] for call in calls if call["name"] == "note"]
    return [each.db.execute("SELECT total(n) FROM added").fetchone()[0] for each in environments]


def add(n: int) -> int:
    """Add one.

    Args:
        n: To what.
    """
    return n + 1


BY_NAME = {"counter": Counter, "ledger": Ledger}
