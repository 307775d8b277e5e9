"""What RL adds to a short SFT under uniform noise. The recipe's settings were chosen on seeds 7 to 10."""

import pytest

import canvasanneal as ca

LEAST_GAIN = 0.2
SMOKE = {"steps": 2, "warmup": {"steps": 2}, "task": {"eval_limit": 4}}


@pytest.mark.parametrize("seed", range(3))
def test_the_quick_start_with_diffusion_gemmas_form(seed, effort, tmp_path, report):
    if seed and effort != "full":
        pytest.skip("further seeds are for the full benchmark")
    changes = SMOKE if effort == "smoke" else {}
    summary = ca.run("train", recipe="quickstart-gemma", seed=seed, output=tmp_path, **changes)
    before, after = (summary[f"eval_{when}"]["accuracy"] for when in ("before", "after"))
    row = {"seed": seed, "after SFT": f"{before:.1%}", "after RL": f"{after:.1%}"}
    report("Held-out accuracy of a small DiffusionGemma that sorts digits", row)
    assert effort == "smoke" or after - before >= LEAST_GAIN
