import json

import torch

from canvasanneal.models.config import SmallModelConfig
from canvasanneal.models.small import build_small_model


def digit_model(seed):
    """Random, but it writes only 1, 2, spaces and end tokens, so that some of its answers are right."""
    model = build_small_model(SmallModelConfig(hidden=16, layers=1, heads=1, expert_width=16), seed)
    model.embed_tokens.weight[model.mask_id] *= 0.1  # so that the context decides
    for name, weight in model.named_parameters():
        if "q_norm" in name:
            weight.fill_(8.0)  # sharp attention, which tells positions apart
    head = model.lm_head.weight
    kept = [*model.tokenizer.encode("12 ").tolist(), model.eos_id]
    first, second = 100 * head[kept[:2]]
    head.zero_()
    # Opposite rows, so that one of them always stands far above the zero of every other token.
    head[kept] = torch.stack([first, first + second / 30, -first, first - second / 30])
    return model


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def generations(folder):
    return [json.loads(line) for line in (folder / "generations.jsonl").read_text().splitlines()]


def write_bfcl(folder, counts):
    """That many questions of each category. The accepted call is f(x=1)."""
    function = {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}, "required": []}}
    question = {"question": [[{"role": "user", "content": "Go."}]], "function": [function]}
    for category, count in counts.items():
        ids, name = [f"{category}_{number}" for number in range(count)], f"BFCL_v4_{category}.json"
        write_rows(folder / name, ({"id": id} | question for id in ids))
        write_rows(
            folder / "possible_answer" / name, ({"id": id, "ground_truth": [{"f": {"x": [1]}}]} for id in ids)
        )
    return folder
