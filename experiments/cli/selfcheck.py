"""`recontext selfcheck`."""

import json
import time
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from experiments.report.table_formats import Cell, Table, render_tables
from experiments.storage.overwrite_check import build_json_keys_check, check_output, write_output
from recontext.errors import InputError
from recontext.progress import track_progress

_is_selfcheck_file = build_json_keys_check("checks", "passed", "hardware")


def selfcheck(*, device: str = "auto", out: Path | None = None) -> None:
    """Check the engine, the methods and the probes on this device, with no download. Exits with 0 if all checks pass.

    Parameters
    ----------
    device
        A torch device. `auto` selects CUDA, then MPS, then the CPU.
    out
        Also write the results to this file, as JSON.
    """
    if out:
        check_output(out, _is_selfcheck_file)

    from experiments.bench.cost_model import describe_machine
    from experiments.selfcheck.check_runner import TOLERANCES, run_checks
    from recontext.engine.hardware.devices import resolve_device

    torch_device = resolve_device(device)
    start = time.perf_counter()
    checks = [asdict(check) for check in track_progress(run_checks(torch_device), "Checking")]
    failure_count = sum(check["status"] == "failed" for check in checks)
    results = describe_machine(torch_device) | {
        "passed": failure_count == 0,
        "seconds": round(time.perf_counter() - start, 1),
        "tolerances": TOLERANCES,
        "checks": checks,
    }
    print(_format_results(results))
    if out:
        write_output(out, json.dumps(results, indent=1) + "\n", _is_selfcheck_file)
    if failure_count:
        raise InputError(f"{failure_count} of {len(checks)} checks FAILED. Do not trust results from {torch_device}.")
    print(f"All checks passed on {torch_device}.")


def _format_results(results: dict[str, Any]) -> str:
    checks = results["checks"]
    dtypes = list(dict.fromkeys(check["dtype"] for check in checks))
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for check in checks:
        status = "FAILED" if check["status"] == "failed" else check["status"]
        error = "" if check["error"] is None else f" {check['error']:.0e}"
        cells[check["check"]][check["dtype"]] = status + error
    rows: list[list[Cell]] = [[name, *map(cells_by_dtype.get, dtypes)] for name, cells_by_dtype in cells.items()]
    title = "{hardware}, torch {torch}, transformers {transformers}: errors against float32 on the CPU"
    notes = ["{check}, {dtype}: {note}".format(**check) for check in checks if check["note"]]
    return render_tables([Table(title.format(**results), ["check", *dtypes], rows)], notes, "table", None)
