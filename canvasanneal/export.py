"""Write a run's result or checkpoint as a model or adapter that other libraries load."""

from canvasanneal import cli

main = cli.on_ranks("export", __doc__, "Wrote the {result} of step {step} to {path}".format_map)

if __name__ == "__main__":
    main()
