"""Environments whose one tool gives the same result at once, or after a plain or an async wait."""

import asyncio
import time

SECONDS = 0.2
RESULT = "Order 4417 left the depot on Monday."


class Instant:
    def reset(self, **row):
        pass

    def look_up(self) -> str:
        """Find the order."""
        return RESULT


class Plain(Instant):
    def look_up(self) -> str:
        """Find the order."""
        time.sleep(SECONDS)
        return RESULT


class Async(Instant):
    async def look_up(self) -> str:
        """Find the order."""
        await asyncio.sleep(SECONDS)
        return RESULT
