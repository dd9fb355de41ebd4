"""Build the manual with Zensical: `python -m tools.build_manual`, from the repository's root."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tools.manual_pages import write_pages

# A browser refuses to start a worker from a file: URL, but starts one from a blob. Search is the only worker.
_WORKER_SCRIPT = """\
if (location.protocol === "file:") {
  const url = URL.createObjectURL(new Blob([%s], { type: "text/javascript" }));
  window.Worker = class extends Worker { constructor() { super(url); } };
}
"""


def build_manual(root: Path) -> Path:
    """Build the manual that `zensical.toml` in `root` describes, and return the path of its home page.

    Raises:
        FileNotFoundError: If a page links to a missing file outside docs/.
        subprocess.CalledProcessError: If another link or an anchor is broken, or an API name does not exist.
    """
    config = tomllib.loads((root / "zensical.toml").read_text(encoding="utf-8"))["project"]
    page_directory, site_directory = root / config["docs_dir"], root / config["site_dir"]
    shutil.rmtree(page_directory, ignore_errors=True)
    write_pages(root, page_directory)
    subprocess.run([sys.executable, "-m", "zensical", "build", "--clean", "--strict"], cwd=root, check=True)

    (worker_path,) = site_directory.glob("assets/javascripts/workers/search.*.js")
    (script_path,) = config["extra"]["polyfills"]
    worker_source = json.dumps(worker_path.read_text(encoding="utf-8"))
    (site_directory / script_path).write_text(_WORKER_SCRIPT % worker_source, encoding="utf-8")
    return site_directory / "index.html"


if __name__ == "__main__":
    try:
        print(f"Open {build_manual(Path.cwd()).as_uri()}")
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        sys.exit(f"Error: {error}")
