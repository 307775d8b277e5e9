"""Episodes whose turns are edited as they are written, and whose later turns reuse the KV cache."""

import canvasanneal as ca
from tests.episodes.support import agent_settings
from tests.training.support import rows, state


def test_the_learner_replays_every_turns_edits(agent, tmp_path):
    model, run = ca.load_model(agent()), tmp_path / "run"
    # Calls are then likelier than an end token after any context.
    model.lm_head.weight[:, 1:] *= 0.2
    model.lm_head.weight[model.end_of_turn_id, 0] = 0.4
    ca.save_model(model, tmp_path / "model")
    settings = agent_settings() | {"objective": {"name": "trajectory", "states": None}, "steps": 1}
    settings["sampling"] |= {"editing_threshold": 0.0, "max_post_steps": 1}
    ca.run("train", model={"path": str(tmp_path / "model"), "device": "cpu"}, output=str(run), **settings)
    [metrics], stored = rows(run), state(run)
    assert metrics["sampler_gap"] < 1e-4 and metrics["grad_norm"] > 0
    second_turns = [name.removesuffix("tokens_KL") for name in stored if name.endswith("/1/tokens_KL")]
    assert second_turns
    for turn in second_turns:
        assert (stored[f"{turn}before_KL"][stored[f"{turn}tokens_KL"] >= 0] != model.mask_id).any()
