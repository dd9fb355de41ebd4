"""The import of bm25s."""

import os
import subprocess
import sys

SCRIPT = """
import probes.common.negative_answers
from recontext.text.bm25 import BM25Index
assert BM25Index(["the ferry", "the mill"]).compute_scores("mill").argmax() == 1
import jax.lax
"""


def test_bm25_import_does_not_initialize_jax_and_leaves_it_importable(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax/__init__.py").touch()
    (tmp_path / "jax/lax.py").write_text("def top_k(*_): print('started')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def capture_stdout(script):
        return subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout

    assert b"started" in capture_stdout("import bm25s")
    assert b"started" not in capture_stdout(SCRIPT)
