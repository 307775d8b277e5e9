"""The benchmarks of the ops and the sampler still run, at sizes that time nothing."""

from benches import gpu_check

FILES = ["vocabulary_ops", "step_ops", "block_attention", "rollout", "block_rollout", "approximations"]
TITLES = [
    "Ops against PyTorch",
    "Head",
    "Experts",
    "Block attention",
    "Rollout, with an adapter",
    "Rollout peers",
    "Block rollout",
    "Rollout profile",
    "Approximations",
]


def test_each_benchmark_prints_its_table(tmp_path):
    log = tmp_path / "benches.log"
    result = gpu_check.run_pytest([f"benches/test_{name}.py" for name in FILES], "smoke", log)
    assert result.outcome == "passed", log.read_text(encoding="utf-8")
    tables = "\n".join(gpu_check.tables_of(log))
    assert [title for title in TITLES if f"## {title}" not in tables] == []
