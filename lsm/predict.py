"""The command `python -m lsm.predict`."""

from lsm import cli

if __name__ == "__main__":
    cli.main(cli.predict)
