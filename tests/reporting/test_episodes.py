from canvasanneal.reporting.runs import Run
from canvasanneal.reporting.samples import read_samples
from tests.reporting.folders import rounds, sample, write_run
from tests.reporting.test_report import page_of

MARKUP = "<script>alert(1)</script><b>"


def test_a_transcript_is_shown_whole_as_text_and_its_turns_replay_in_order(tmp_path):
    transcript = [
        {"role": "assistant", "content": "<tool_call>go", "given": 11},
        {"role": "tool", "name": "<i>", "content": MARKUP},
        {"role": "assistant", "content": "ok"},
    ]
    tokens = ["<tool_call>", "go", "<eos>", "<eos>", "o", "k", "<eos>", "<eos>"]
    episode = sample(tokens, [-1, 1, 0, 2, 1, 0, 0, 1], transcript=transcript, ending="answered")
    metrics = rounds([1], turns=[2], tool_calls=[1], failed_calls=[0], lost_episodes=[0])
    run = write_run(tmp_path / "run", metrics, [episode], sampling={"length": 4})

    [found] = read_samples(Run.read(run))
    assert found.cells == [("<tool_call>", 0), ("go", 2), ("·", 1), ("o", 4), ("k", 3), ("·", 3)]
    page = page_of(tmp_path, run)
    assert f"assistant<tool_call>gotool <i>{MARKUP}assistantok" in page.text
    assert '<span class="teacher">&lt;tool_call&gt;</span>go' in page.source
    assert "ending: answered" in page.text
    assert [tag for tag, _ in page.elements if tag in ("hr", "script")] == ["hr", "script"]
    titles = {alt.partition(":")[0] for alt in page.attribute("alt")}
    assert titles >= {"Turns", "Tool calls", "Failed calls", "Lost episodes"}
