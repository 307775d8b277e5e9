"""Fine-tune a masked diffusion language model on teacher traces and answers."""

from canvasanneal import cli

main = cli.on_ranks("sft", __doc__)

if __name__ == "__main__":
    main()
