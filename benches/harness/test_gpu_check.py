"""The GPU owner's command must not report a fault, or something that did not run, as a pass."""

import subprocess
import sys

import pytest
import torch

from benches import gpu_check, test_agreement
from canvasanneal.errors import InputError
from canvasanneal.ops.selfcheck import Comparison

MEASURE = (
    """print('["Speed", {"a": 1}]', file=open(os.environ["CANVASANNEAL_BENCH_ROWS"], "a"), flush=True)"""
)
TABLE = "## Speed\n\n| a   |\n| --- |\n| 1   |"


@pytest.fixture
def check(tmp_path, monkeypatch):
    """check(stage=body of its test, ...) gives the status, each stage's outcome, and the report."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def run(*flags, **bodies):
        for name, body in bodies.items():
            (tmp_path / f"test_{name}.py").write_text(
                f"import os, pytest, time\ndef test_it():\n    {body}\n"
            )
        stages = {name: [str(tmp_path / f"test_{name}.py")] for name in bodies}
        monkeypatch.setattr(gpu_check, "stages_for", lambda *_: stages)
        status = gpu_check.main(["--output", str(tmp_path), "--cpu", *flags])
        report = (tmp_path / "report.md").read_text(encoding="utf-8")
        rows = [[cell.strip() for cell in line.split("|")] for line in report.splitlines() if "|" in line]
        return status, [row[2] for row in rows if row[1] in bodies], report

    return run


def test_a_crash_loses_no_result_and_stops_no_later_stage(check, tmp_path):
    sees_it = f"assert {TABLE!r} in open({str(tmp_path / 'report.md')!r}).read()"
    status, outcomes, report = check(first=f"{MEASURE}; os.kill(os.getpid(), 9)", second=sees_it)
    assert (status, outcomes) == (1, ["FAILED", "passed"]) and TABLE in report
    status, outcomes, report = check(first="pass")
    assert (status, outcomes) == (0, ["passed"]) and TABLE not in report


def test_what_did_not_run_or_finish_fails_the_check(check):
    assert check(first="pytest.skip('needs a GPU')")[:2] == (1, ["not run"])
    late = check("--minutes", "0.005", first="time.sleep(60)", second="pass")
    assert late[:2] == (1, ["out of time", "not run"])


def test_without_a_usable_gpu_nothing_passes(tmp_path, monkeypatch, capsys):
    def unusable():
        raise InputError("PyTorch cannot use it, with NVIDIA driver 535")

    for has_gpu, cause in ((lambda: False, "no GPU was found"), (unusable, "driver 535")):
        monkeypatch.setattr(gpu_check, "has_gpu", has_gpu)
        assert gpu_check.main(["--output", str(tmp_path)]) == 1
        assert cause in capsys.readouterr().err


def test_every_stage_exists(monkeypatch):
    monkeypatch.setattr(gpu_check, "_workers", lambda _: [])
    stages = gpu_check.stages_for(torch.device("cuda"), "full")
    assert all((gpu_check.ROOT / arguments[0]).exists() for arguments in stages.values())


def test_a_wrong_kernel_is_named_and_fails(monkeypatch):
    results, rows = [Comparison("moe (output 0)", 0.01, 0.03), Comparison("moe (gradient 1)", 0.5, 0.03)], []
    monkeypatch.setattr(test_agreement, "compare_kernels", lambda *_, **__: results)
    with pytest.raises(AssertionError):
        test_agreement.test_kernels_agree_with_their_references(
            "SDAR-4B", torch.device("cpu"), "quick", lambda _, row: rows.append(row)
        )
    assert [(row["worst relative error"], row["wrong"]) for row in rows] == [("5.0e-01", "moe (gradient 1)")]


def test_the_training_stage_needs_little_more_than_torch_and_transformers():
    absent = ["datasets", "deepspeed", "jsonargparse", "math_verify", "pydantic"]
    code = f"import sys; sys.modules |= dict.fromkeys({absent}); import canvasanneal.training.runs"
    subprocess.run([sys.executable, "-c", code], cwd=gpu_check.ROOT, check=True)
