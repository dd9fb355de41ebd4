"""`python -m experiments` is the `recontext` command, for a checkout that is not installed."""

from experiments.cli import main

if __name__ == "__main__":
    main()
