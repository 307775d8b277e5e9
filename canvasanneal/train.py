"""Train a masked diffusion language model with CanvasAnneal.

With no recipe or file this is the quick start, whose settings replace the defaults shown here.
"""

from canvasanneal import cli

main = cli.on_ranks("train", __doc__)

if __name__ == "__main__":
    main()
