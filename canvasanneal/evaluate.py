"""Score a model on held-out problems, from a blank canvas. A rerun completes the folder."""

from canvasanneal import cli
from canvasanneal.evaluation.display import describe

main = cli.on_ranks("evaluate", __doc__, describe)

if __name__ == "__main__":
    main()
