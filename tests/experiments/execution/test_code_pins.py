"""A label never holds the results of two versions of a user's measure."""

import importlib
import linecache
import sys
import uuid
from pathlib import Path

import pytest
import torch

from experiments.data import Task
from experiments.module_loader import _execute_module, import_reference
from experiments.plan.catalogue import build_measures
from experiments.runner import Job, run_jobs
from experiments.storage.source_hash import compute_code_pin, serialize_option
from recontext import InputError
from tests.experiments.run_factories import read_records
from tests.helpers import tiny_models

PROBE = "def probe(document, item):\n    "
HELPER = "def get_value():\n    return 111\n"
PROJECTS = {
    "local import": {"helper.py": HELPER, "mine.py": PROBE + "from helper import get_value\n    return get_value()"},
    "submodule": {
        "lab/__init__.py": "",
        "lab/util.py": HELPER,
        "mine.py": f"import lab.util\n{PROBE}lab.util.get_value()",
    },
    "namespace package": {
        "lab/deep/util.py": HELPER,
        "mine.py": PROBE + "from lab.deep import util\n    util.get_value()",
    },
    "relative import": {
        "lab/__init__.py": "def run():\n    from .util import get_value\n    return get_value()",
        "lab/util.py": HELPER,
        "mine.py": PROBE + "import lab\n    return lab.run()",
    },
    "import by name": {
        "helper.py": HELPER,
        "mine.py": f"import importlib\n{PROBE}importlib.import_module('helper').get_value()",
    },
    "star import": {"helper.py": HELPER, "mine.py": f"from helper import *\n{PROBE}return get_value()"},
    "computed name": {"mine.py": f"{HELPER}{PROBE}return globals()['get' + '_value']()"},
    "loaded value": {"gain.txt": "111", "mine.py": f"GAIN = int(open('gain.txt').read())\n{PROBE}return GAIN"},
}
# Each reads 111, directly or not. They are tested in a module and in a notebook cell.
SOURCES = {
    "global": f"GAIN = 111\n{PROBE}return GAIN",
    "nested function": f"GAIN = [111]\n{PROBE}return lambda x, hook: GAIN[0] * x",
    "default": "def probe(document, item, gain=111): ...",
    "closure": "def make(gain):\n    return lambda document, item: gain\nprobe = make(111)",
    "partial": "import functools\nprobe = functools.partial(lambda document, item, gain: gain, gain=111)",
    "cached helper": f"import functools\n@functools.cache\n{HELPER}{PROBE}return get_value()",
    "tensor": f"import torch\nVECTOR = torch.ones(2) * 111\n{PROBE}return VECTOR.add(1)",
    "library function": f"import torch\nREDUCE = {{111: torch.mean}}.get(110 + 1, torch.sum)\n{PROBE}return REDUCE",
    "module attribute": f"import torch\nlayer = torch.nn.Identity()\nlayer.gain = 111\n{PROBE}return layer.gain",
    "slots": "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass Config:\n    gain: int\n"
    f"config = Config(111)\n{PROBE}return config.gain",
    "cached_property": "import functools\nclass Config:\n    @functools.cached_property\n    def gain(self):\n"
    f"        return 111\n{PROBE}return Config().gain",
    "class": "import dataclasses\nfrom probes.measure import Probe\n@dataclasses.dataclass(frozen=True)\n"
    "class probe(Probe):\n    def __call__(self, document, item):\n        return 111",
}


@pytest.fixture
def load_probe(tmp_path, monkeypatch):
    """Return a function that writes files, and imports `mine:probe` from them as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("helper", "lab")]:
            del sys.modules[name]

    def write_and_import(files):
        for name, source in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(source)
        unload_modules()
        importlib.invalidate_caches()
        _execute_module.cache_clear()
        return import_reference("mine:probe")

    yield write_and_import
    unload_modules()


def run_cell(source):
    """Execute `source` as IPython does, and return its `probe`."""
    filename, namespace = f"<cell-{uuid.uuid4()}>", {"__name__": "__main__"}
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace)
    return namespace["probe"]


def run_probe(output_directory, limit, probe="mine:probe"):
    job = Job(Task("builtin:needle", limit=limit, length=120), build_measures(probes=[{"name": probe, "label": "p"}]))
    run_jobs(output_directory, {"command": "probe"}, [tiny_models.get_backbone()], [job])
    return [record.metrics["x"] for record in read_records(output_directory)]


@pytest.mark.parametrize("files", PROJECTS.values(), ids=PROJECTS)
def test_edit_to_a_loaded_file_changes_the_pin(load_probe, files):
    probe = load_probe(files)
    pin = compute_code_pin(probe)
    probe(None, None)
    assert pin.startswith("source:") and compute_code_pin(probe) == compute_code_pin(load_probe(files)) == pin
    assert compute_code_pin(load_probe({name: text.replace("111", "222") for name, text in files.items()})) != pin


@pytest.mark.parametrize("in_notebook", [False, True], ids=["module", "notebook"])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_pin_changes_with_used_code_only(load_probe, source, in_notebook):
    def compute_pin(text):
        return compute_code_pin(run_cell(text) if in_notebook else load_probe({"mine.py": text}))

    pin = compute_pin(source)
    assert pin.startswith("source:") and compute_pin(source.replace("111", "222")) != pin
    assert compute_pin(f"# A comment.\ndef other(document, item): ...\nother.axes = {{}}\n\n{source}\n") == pin


def test_notebook_pin_ignores_the_plan_and_mutable_probe_state():
    source = (
        "import functools\nlimit, call_count, log = 2, 0, []\n"
        "class Counter:\n    def __init__(self):\n        self.count = 0\n"
        "    @functools.cached_property\n    def step(self):\n        return 1\n"
        "    def increment(self):\n        self.count += self.step\ncounter = Counter()\n"
        f"{PROBE}global call_count\n    call_count += 1\n    log.append(item)\n    counter.increment()"
    )
    probe = run_cell(source)
    probe(None, None)
    assert compute_code_pin(probe) == compute_code_pin(run_cell(source.replace("= 2,", "= 9,")))


def test_loaded_module_is_pinned_by_the_source_that_it_runs(load_probe):
    probe = load_probe(PROJECTS["submodule"])
    pin = compute_code_pin(probe)
    Path("lab/util.py").write_text(HELPER.replace("111", "22"))
    assert compute_code_pin(probe) == pin
    importlib.reload(sys.modules["lab.util"])
    assert compute_code_pin(probe) != pin


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_lazy_import_has_the_same_pin_after_its_first_use(load_probe):
    files = {"helper.py": HELPER, "mine.py": f"lazy from helper import get_value\n{PROBE}return get_value()"}
    probe = load_probe(files)
    pin = compute_code_pin(probe)
    probe(None, None)
    assert compute_code_pin(probe) == pin != compute_code_pin(load_probe(files | {"helper.py": "get_value = int"}))


def test_edited_helper_is_rejected_on_resume(load_probe):
    files = {"helper.py": HELPER, "mine.py": PROBE + "from helper import get_value\n    return {'x': get_value()}"}
    load_probe(files)
    run_probe("run", 1)
    load_probe(files | {"helper.py": HELPER.replace("111", "222")})
    with pytest.raises(InputError, match=r"p\.code was .* set the measure's `version`"):
        run_probe("run", 2)
    load_probe(files)
    assert run_probe("run", 2) == [111, 111]


def test_version_replaces_the_source_pin_if_stored_results_repeat(load_probe):
    def run_variant(expression, version, limit):
        load_probe({"mine.py": f"{PROBE}return {{'x': {expression}}}\n{version}"})
        return run_probe("run", limit)

    run_variant("2", "", 1)
    with pytest.raises(InputError, match="x was 2, and is now 3"):
        run_variant("3", "probe.version = 1", 2)
    run_variant("1 + 1", "probe.version = 1", 2)
    assert run_variant("4 / 2", "probe.version = 1", 3) == [2, 2, 2]
    with pytest.raises(InputError, match='was "version:1", and is now "version:2"'):
        run_variant("4 / 2", "probe.version = 2", 4)


def test_code_without_source_resumes_only_if_stored_results_repeat(tmp_path):
    def run_variant(value, limit):
        namespace = {"__name__": "__main__"}
        exec(f"import time\n{PROBE}return {{'x': {value}, 'clock': time.time_ns()}}", namespace)
        return run_probe(tmp_path, limit, namespace["probe"])

    run_variant(1, 1)
    assert run_variant(1, 2) == [1, 1]
    with pytest.raises(InputError, match="x was 1, and is now 2"):
        run_variant(2, 3)


def test_tensor_option_keeps_the_digest_that_stored_labels_contain():
    assert serialize_option(torch.arange(3)) == "Tensor#7aafc5c0bc4ee439"
