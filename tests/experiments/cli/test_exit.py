"""The end of a command's process."""

import subprocess
import sys

PROGRAM = """
import sys
from experiments.cli import main

class Resource:
    def __del__(self, write=sys.stdout.write):
        write("finalized")

resource = Resource()
resource.cycle = resource
sys.argv = ["recontext", "--version"]
main()
"""


def test_reference_cycles_are_collected_at_exit():
    """Otherwise a user's unclosed file loses its buffer, and triton prints a report of leaks."""
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert result.stdout.endswith("finalized")
