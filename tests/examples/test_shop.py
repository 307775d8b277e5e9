import json

import pytest

import canvasanneal as ca
from examples import shop
from tests.episodes.support import write_agent


def test_only_the_one_cancellation_is_rewarded_and_arguments_are_data():
    environment = shop.Shop()
    for cancelled, reward in ([], 0), (["rug", "other"], 0), (["other"], 0), (["rug"], 1), ([], 0):
        environment.reset("Ada", "rug", seed=3)
        orders = environment.list_orders(environment.find_customer("Ada"))
        orders["other"] = next(number for item, number in orders.items() if item != "rug")
        for item in cancelled:
            environment.cancel_order(orders[item])
        assert environment.get_reward() == reward
    with pytest.raises(ValueError, match="no customer"):
        environment.find_customer("' OR '1' = '1")
    with pytest.raises(ValueError, match="no open order"):
        environment.cancel_order("0 OR 1")


def test_the_teachers_replayed_calls_earn_the_reward_in_training(tmp_path):
    shop.write_rows(rows := tmp_path / "shop.jsonl", count=12)
    task = {"name": "custom", "train_data": str(rows), "environment_factory": f"{shop.__file__}:Shop"}
    ca.run(
        "train",
        model={"path": str(write_agent(tmp_path / "model", "sdar"))},
        task=task | {"max_tool_calling_iterations": 3},
        sampling={"length": 128, "steps": 1, "block_length": 128},
        curriculum={"p_pure": 0, "uniform": [0, 0]},
        batch_size=1,
        group_size=2,
        steps=1,
        evaluate=False,
        output=str(tmp_path / "run"),
    )
    samples = [json.loads(line) for line in (tmp_path / "run/samples.jsonl").read_text().splitlines()]
    # The last turn is the random student's, and may hold a broken call.
    made = [(each["reward_parts"], each["tool_calls"] - each["failed_calls"]) for each in samples]
    assert made == [({"Shop": 1}, 3)] * 2
