import base64
import hashlib
import io
import json
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import imread

from canvasanneal import report, sft, train
from canvasanneal.reporting.plots import Curve, Curves, save_figure
from tests.reporting.folders import noisy_rounds, rounds, sample, summary_text, write_run


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.elements, self.text = path.read_text(encoding="utf-8"), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def attribute(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def page_of(tmp_path, *arguments):
    report.main([*map(str, arguments), "--output", str(tmp_path / "out" / "report.html")])
    return Page(tmp_path / "out" / "report.html")


def has_colour(path, colour):
    return (np.abs(imread(path)[..., :3] - to_rgb(colour)).max(axis=-1) < 0.005).any()


def test_real_rl_and_sft_runs(tmp_path):
    tiny = ["--recipe", "quickstart", "--steps", "4", "--batch_size", "8", "--sampling.steps", "6"]
    tiny += ["--task.train_limit", "40", "--task.eval_limit", "8", "--model.device", "cpu"]
    tiny += ["--validation.every", "2", "--validation.size", "8"]
    train.main([*tiny, "--output", str(tmp_path / "rl"), "--warmup.steps", "2", "--curriculum.p_pure", "0.5"])
    sft.main([*tiny, "--output", str(tmp_path / "sft")])
    page = page_of(tmp_path, tmp_path / "rl", tmp_path / "sft", "--figures", tmp_path / "figures")

    # A metric that training renames would silently lose its panel.
    assert [alt.partition(" against")[0] for alt in page.attribute("alt")] == [
        *["Held out: Accuracy"] * 2,
        *["Validation: Accuracy"] * 2,
        *(f"{name}: Reward" for name in ("All groups", "Pure groups", "Guided groups")),
        *(f"{name}: Reward" for name in ("correct", "order", "median")),
        *(f"{name}: Mask ratio" for name in ("All groups", "Guided groups")),
        "Groups with a right answer: Share",
        "Groups with tied rewards: Share",
        "Entropy: Nats a token",
        "Spread of a group's rewards: Standard deviation",
        "Replies cut off: Share",
        "Time of a run",
        "Sampling speed: Canvas tokens a second",
        "Completion length: Tokens",
        "Loss: value",
        "KL to the reference: Nats a token",
        "Gradient norm: value",
        "Clipped tokens: Share",
        "Warm-up loss: value",
    ]
    metrics = [json.loads(line) for line in (tmp_path / "rl" / "metrics.jsonl").read_text().splitlines()]
    assert "Peak" not in page.text  # no table ranks by reward
    assert f"<td>{metrics[-1]['rollouts']}</td>" in page.source
    assert {"cell teacher", "replay"} <= set(page.attribute("class"))
    assert "Held out, after training" in page.text  # all that SFT has to show
    figures = {path.name for path in (tmp_path / "figures").iterdir()}
    assert figures == {f"{name}.png" for name in ("accuracy", "reward", "mask-ratio", "time", "canvas")}
    assert has_colour(tmp_path / "figures" / "canvas.png", "#ffd98a")


def test_markup_and_tex_stay_text_everywhere(tmp_path):
    markup = "</script><b id=x>\"'{{ 7 * 7 }}$\\frac{$"
    tokens = [markup, "\ud800", "\x00", "$\\oops$"]
    metrics = rounds([1.0], update_time=[1], **{f"reward/{markup}": [0.5], "reward/other": [0.5]})
    samples = [
        sample(tokens, prompt=[{"role": "user", "content": markup}], reward_parts={markup: 1})
        | {"logged": {markup: markup}}
        | dict.fromkeys(("gold", "extracted", "category", "error"), markup),
        sample([], [], completion=markup, teacher_prefix=markup[:12], prompt=markup, reward=None),
    ]
    folder = write_run(tmp_path / "<b id=x>$^$", metrics, samples, task={"name": markup}, seed=markup)
    summary = {
        "warnings": [markup],
        "device": markup,
        "backends": {markup: markup},
        "versions": {"a": markup},
    }
    (folder / "summary.json").write_text(summary_text(**summary))
    flags = ["--title", markup, "--figures", tmp_path / "figures", "--format", "pdf"]
    page = page_of(tmp_path, folder, "--method", markup, write_run(tmp_path / "b", metrics), *flags)

    assert "<b id" not in page.source
    assert f"user: {markup}" in page.text
    assert f"{markup}\ufffd\ufffd$\\oops$" in page.text
    assert [tag for tag, _ in page.elements].count("script") == 1
    for source in page.attribute("src"):
        svg = ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")))
        assert not [element for element in svg.iter() if element.get("id") == "x"]
    written = list((tmp_path / "figures").iterdir())
    assert len(written) == 5  # reward and time for both tasks, and one canvas
    assert all(
        path.read_bytes().startswith(b"%PDF") and b"/Type3" not in path.read_bytes() for path in written
    )


def test_the_page_loads_nothing_and_its_policy_admits_its_own_script(tmp_path):
    page = page_of(tmp_path, write_run(tmp_path / "run", rounds([1.0]), [sample()]))
    assert all(link.startswith(("data:", "#")) for link in page.attribute("src") + page.attribute("href"))
    script = re.search("<script>(.*)</script>", page.source, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert any("default-src 'none'" in policy and digest in policy for policy in page.attribute("content"))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_runs_at_every_stage(tmp_path):
    starting = write_run(tmp_path / "a", metrics=[], samples=[])
    warming = write_run(tmp_path / "b", warmup=[{"step": 1, "loss": 2.0, "update_time": 1.0}], seed=1)
    nulls = write_run(tmp_path / "c", rounds([None, None], kl=[None, None]), seed=2)
    training = write_run(tmp_path / "d", noisy_rounds(3), [sample()], seed=3)
    for log in ("metrics.jsonl", "samples.jsonl"):
        with (training / log).open("a") as file:
            file.write('{"step": 4, "rew')
    finished = write_run(tmp_path / "e", noisy_rounds(100), accuracy=0.5, seed=3)

    assert "it is starting" in page_of(tmp_path, starting).text
    assert page_of(tmp_path, warming).attribute("alt") == [
        "Time of a run",
        "Warm-up loss: value against Step",
    ]
    text = " ".join(page_of(tmp_path, starting, warming, nulls, training, finished).text.split())
    for expected in (
        "4 unfinished",
        "at warm-up step 1",
        "at step 3 of 100",
        "50.0% 48.0–52.0",
        "share seed 3",
    ):
        assert expected in text


def test_runs_tested_on_different_examples_get_a_warning(tmp_path):
    folders = [write_run(tmp_path / str(seed), accuracy=0.5, seed=seed) for seed in (0, 1)]
    assert "different examples" not in page_of(tmp_path, *folders).text
    summary = json.loads((folders[0] / "summary.json").read_text())
    (folders[0] / "summary.json").write_text(json.dumps(summary | {"data_sha256": {"task.eval_data": "0"}}))
    assert "different examples" in page_of(tmp_path, *folders).text


def test_a_long_run_with_long_samples_makes_a_small_page(tmp_path):
    long = sample(["word " * 4] * 3000, range(3000), prompt="p" * 100_000)
    page = page_of(tmp_path, write_run(tmp_path / "run", noisy_rounds(30_000), [long] * 20))
    assert len(page.source) < 350_000
    assert "1,976 more positions" in page.text


def test_thinning_keeps_a_spike_in_the_band():
    x, y = np.arange(100_000), np.zeros(100_000)
    y[54_321] = 7
    axes = Figure().subplots()
    Curves("", "", "", [Curve("spike", x, y, y, y)]).draw(axes)
    assert len(axes.lines[0].get_xdata()) == 400
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == 7


def test_the_same_curves_give_the_same_bytes():
    drawings = io.BytesIO(), io.BytesIO()
    for drawing in drawings:
        save_figure(drawing, [Curves("", "", "", [Curve("a", [1, 2], [1, 2], [0, 1], [2, 3])])])
    assert drawings[0].getvalue() == drawings[1].getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give at least one run's folder"),
        (["absent"], "absent is not a folder"),
        (["."], "for the runs inside it, give ./*/"),
        (["run", "--output", "run/metrics.jsonl"], "must end in .html"),
        (["run", "--output", "run/config.yaml/page.html"], "could not be written"),
        (["run", "--threshold", "nan"], "--threshold must be finite"),
        (["--method", "run"], "needs a label and then at least one run's folder"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    write_run(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        report.main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code and message in line
    assert not list(tmp_path.rglob("*.html"))


def test_help_imports_nothing_heavy_and_a_report_needs_no_torch(tmp_path):
    program = """
import sys
from canvasanneal import report
assert not {"numpy", "matplotlib", "jinja2"} & set(sys.modules)
report.main(sys.argv[1:])
assert "torch" not in sys.modules
"""
    arguments = [write_run(tmp_path / "run"), "--output", tmp_path / "report.html"]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)
