"""An environment with state, written as for TRL: the model cancels an order in a shop's SQLite database.

The ids differ in every row's shop, so it takes three calls. Write the rows, each with a teacher's transcript,
and train on them:

    python examples/shop.py shop.jsonl
    canvasanneal train --recipe custom --model.path MODEL --task.train_data shop.jsonl \\
        --task.environment_factory examples/shop.py:Shop --task.max_tool_calling_iterations 5
"""

import itertools
import json
import random
import sqlite3
import sys
from pathlib import Path

NAMES = ["Ada", "Ben", "Cleo", "Dev", "Eva", "Finn", "Gus", "Hana", "Ivo", "June", "Kofi", "Lena"]
ITEMS = ["lamp", "desk", "kettle", "rug", "clock", "chair", "mirror", "vase"]


class Shop:
    def __init__(self) -> None:
        self._db = sqlite3.connect(":memory:")
        self._db.execute("CREATE TABLE customers (id INTEGER PRIMARY KEY, name TEXT)")
        self._db.execute(
            "CREATE TABLE orders (id INTEGER PRIMARY KEY, customer INTEGER, item TEXT, open BOOL)"
        )

    def reset(self, name: str, item: str, seed: int, **row: object) -> None:
        """Stock the shop. An instance serves many episodes, so nothing of the last one may be left."""
        rng = random.Random(seed)
        customers = dict(zip(NAMES, rng.sample(range(10, 100), len(NAMES)), strict=True))
        items = [item, *rng.sample([other for other in ITEMS if other != item], 2)]
        bought = list(itertools.product(customers.values(), items))
        orders = dict(zip(bought, rng.sample(range(100, 1000), len(bought)), strict=True))
        self._db.executescript("DELETE FROM customers; DELETE FROM orders")
        self._db.executemany("INSERT INTO customers (name, id) VALUES (?, ?)", customers.items())
        self._db.executemany("INSERT INTO orders VALUES (?, ?, ?, 1)", [(n, *of) for of, n in orders.items()])
        self._unwanted = orders[customers[name], item]

    def find_customer(self, name: str) -> int:
        """Look up a customer's id.

        Args:
            name: The customer's first name.
        """
        if found := self._db.execute("SELECT id FROM customers WHERE name = ?", [name]).fetchone():
            return found[0]
        raise ValueError(f"no customer is called {name}")

    def list_orders(self, customer_id: int) -> dict[str, int]:
        """Give the id of each item's open order.

        Args:
            customer_id: Whose orders to list.
        """
        query = "SELECT item, id FROM orders WHERE customer = ? AND open ORDER BY id"
        return dict(self._db.execute(query, [customer_id]))

    def cancel_order(self, order_id: int) -> str:
        """Cancel an order, which cannot be undone.

        Args:
            order_id: The order to cancel.
        """
        if self._db.execute("UPDATE orders SET open = 0 WHERE id = ? AND open", [order_id]).rowcount:
            return "cancelled"
        raise ValueError(f"there is no open order {order_id}")

    def get_reward(self) -> float:
        """1 if the unwanted order has been cancelled, and no other."""
        return float(
            self._db.execute("SELECT id FROM orders WHERE NOT open").fetchall() == [(self._unwanted,)]
        )


def teach(name: str, item: str, seed: int) -> list[dict]:
    """A teacher's transcript: the chat messages that follow the prompt."""
    shop, messages = Shop(), []
    shop.reset(name, item, seed)

    def call(tool: str, **arguments: object) -> object:
        result = getattr(shop, tool)(**arguments)
        request = {"type": "function", "function": {"name": tool, "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [request]})
        messages.append({"role": "tool", "name": tool, "content": str(result)})
        return result

    orders = call("list_orders", customer_id=call("find_customer", name=name))
    call("cancel_order", order_id=orders[item])
    return [*messages, {"role": "assistant", "content": f"I have cancelled your {item}."}]


def write_rows(path: str | Path, count: int = 1000) -> None:
    with Path(path).open("w", encoding="utf-8") as file:
        for seed in range(count):
            rng = random.Random(f"row {seed}")
            row = {"name": rng.choice(NAMES), "item": rng.choice(ITEMS), "seed": seed}
            prompt = [{"role": "user", "content": "I am {name}. Please cancel my {item}.".format(**row)}]
            print(json.dumps({"prompt": prompt, **row, "trace": teach(**row)}), file=file)


if __name__ == "__main__":
    write_rows(sys.argv[1])
