"""A task whose answers can be had only by chaining calls: each row has a staff directory of its own.

`python benches/directory.py FOLDER` writes its data. SFT's questions take one call, or now and then two, and
those of RL take two or three in an order that SFT never shows.
"""

import json
import random
import sys
from pathlib import Path

NAMES = """Ann Ben Carl Dan Emma Frank Grace Henry Ivan Jack Kate Leo Mary Nick Oscar Paul Rose Sam Tom Victor
Adam Alice Bob David Eric George Helen James John Laura Mark Peter Ruth Sarah Simon Susan""".split()  # noqa: SIM905
CITIES = """Paris Rome London Berlin Madrid Vienna Athens Dublin Boston Chicago Tokyo Delhi Cairo Sydney
Toronto Moscow Seattle Denver Miami Houston Venice Milan Oxford Geneva""".split()  # noqa: SIM905
SHOWN = [["manager"]] * 4 + [["city"]] * 4 + [["manager", "city"]]
UNSEEN = [["manager", "manager"], ["manager", "manager", "city"]]
FILES = {"sft": (SHOWN, 2000), "train": (UNSEEN, 2000), "validation": (UNSEEN, 64), "test": (UNSEEN, 200)}


class Directory:
    def reset(self, seed: int, **row: object) -> None:
        rng = random.Random(seed)
        chain = rng.sample(NAMES, len(NAMES))
        self._managers = dict(zip(chain, chain[1:] + chain[:1], strict=True))
        self._cities = {name: rng.choice(CITIES) for name in NAMES}

    def manager(self, of: str) -> str:
        """Find a manager.

        Args:
            of: A name.
        """
        return self._managers[of]

    def city(self, of: str) -> str:
        """Find a home.

        Args:
            of: A name.
        """
        return self._cities[of]


def problem(seed: int, tools: list[str], name: str) -> dict:
    """A row, with the transcript of a teacher that makes just the calls needed."""
    directory, trace = Directory(), []
    directory.reset(seed)
    whom = name + "'s manager" * tools.count("manager")
    for tool in tools:
        call = {"type": "function", "function": {"name": tool, "arguments": {"of": name}}}
        name = getattr(directory, tool)(name)
        trace += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "name": tool, "content": name},
        ]
    question = f"Where does {whom} live?" if "city" in tools else f"Who is {whom}?"
    trace.append({"role": "assistant", "content": name})
    return {"prompt": question, "answer": name, "seed": seed, "trace": trace}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for place, (split, (kinds, count)) in enumerate(FILES.items()):
        rng = random.Random(split)
        rows = (problem(place * 10**6 + n, kinds[n % len(kinds)], rng.choice(NAMES)) for n in range(count))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
