"""lm-eval's command line with the model `recontext` registered, since lm-eval loads no plugins."""

import sys

from lm_eval.__main__ import cli_evaluate

from recontext.errors import InputError


def main() -> None:
    """Run lm-eval with the arguments in `sys.argv`."""
    try:
        cli_evaluate()
    except InputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
