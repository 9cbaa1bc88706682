"""The command `python -m lsm.fit`."""

from lsm import cli

if __name__ == "__main__":
    cli.main(cli.fit)
