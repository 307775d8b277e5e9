"""Sweep methods and settings over tasks and seeds, and compare them by held-out accuracy."""

from canvasanneal import cli
from canvasanneal.experiments.study.design import StudyConfig, read_design


def _study(config: StudyConfig) -> None:
    design = read_design(config)

    from canvasanneal.experiments.study.running import carry_out
    from canvasanneal.experiments.study.summary import write_summary

    print(write_summary(design, carry_out(design, config.jobs)))
    print(f"Tables, figures and every run are in {design.folder}")


main = cli.command("study", __doc__, StudyConfig, _study)

if __name__ == "__main__":
    main()
