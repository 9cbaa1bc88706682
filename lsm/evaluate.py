"""The command `python -m lsm.evaluate`."""

from lsm import cli

if __name__ == "__main__":
    cli.main(cli.evaluate)
