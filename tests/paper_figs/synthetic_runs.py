"""Synthetic runs with the structure of real ones and known true effects."""

import itertools
import json

import numpy as np

from experiments.storage.manifest import Manifest
from experiments.storage.migration_v1 import RecordParser

GAINS = {"vanilla": 0.0, "recontext": 0.25, "focused": 0.5, "gold": 1.0, "random": -0.25, "bm25": 0.125}
ARMS = {"recontext": 0.01, "random": 0.0, "distractor": -0.01, "gold": 0.02}
BENCHMARK = {
    **{"model": "org/Small-1M", "device": "cpu", "dtype": "float32", "hardware": "2 cores"},
    **{"tokens": 6000, "new_tokens": 20, "repeats": 2, "stages": {"prefill": 4.0, "rounds": 0.5, "answer": 1.0}},
    "cases": [
        {"name": name, "against": against, "seconds": [5, 7], "ratio": ratio, "ratio_low": 0.8, "ratio_high": 1.1}
        for name, against, ratio in (("stock", "stock", 1), ("ask", "stock", 0.9), ("open", "prefill", 1.05))
    ],
}


def _generate_item_fields(model, tasks, items):
    for task, item in itertools.product(tasks, range(items)):
        yield {"model": model, "task": task, "item": f"q{item}", "cluster": f"q{item}", "kind": "qa", "tags": {}}


def generate_method_records(gains=GAINS, tasks=("nq",), items=6, model="org/Small-1M", noise=0.0):
    """Yield format-1 records whose items vary widely, and whose methods add exactly their `gains`, plus `noise`."""
    rng = np.random.default_rng(items)
    for item_fields in _generate_item_fields(model, tasks, items):
        base_logprob, f1 = -float(rng.integers(2, 9)), float(rng.integers(3)) / 4
        for method, gain in gains.items():
            metrics = {"answer_logprob": base_logprob + gain + noise * rng.normal(), "seconds": 30.0}
            if "=" not in method:
                metrics |= {"f1": f1 + gain / 8 + noise * rng.normal() / 8, "exact_match": float(gain > 0)}
            if method != "vanilla":
                metrics["evidence_recall"] = float(rng.random() < 0.3 + gain)
            match = method.partition("match=")[2] or "focused"
            tags = {"matched": match} if method.startswith(("random", "bm25")) else {}
            yield item_fields | {"method": method, "metrics": metrics, "tags": tags, "output": "a secret answer"}


def generate_probe_records(tasks=("nq",), items=6, model="org/Small-1M", layers=4, noise=0.0):
    """Yield format-1 records. Each round adds the arm's effect to the last layer's cosine, and half to the null."""
    rng = np.random.default_rng(items)

    def add_noise(values, scale=1.0):
        return (np.asarray(values) + noise * scale * rng.normal(size=np.shape(values))).round(5).tolist()

    for item_fields in _generate_item_fields(model, tasks, items):
        for arm, effect in ARMS.items():
            rise, start = effect * np.outer(range(3), np.linspace(0, 1, layers)), rng.random(layers) / 10
            arrays = {"unembed_first": add_noise(start + rise, 0.01), "null_unembed_first": add_noise(rise / 2, 0.01)}
            arrays |= {"lens_logprob": add_noise(10 * rise - 5), "embed_mean": add_noise(rise, 0.01)}
            yield item_fields | {"method": f"alignment {arm}", "metrics": {"cosine_gain": 2 * effect}, "arrays": arrays}
        for arm in ("gold", "random"):
            rises = float(arm == "gold")
            fields = {
                "metrics": {"rises_every_round": rises},
                "arrays": {"cosine": [0.5, 0.5 + rises / 8, 0.5 + rises / 4]},
            }
            fields |= {
                "role": "probe",
                "name": "theorem",
                "arm": arm,
                "tags": {"gold_on_top": item_fields["item"] == "q0"},
            }
            yield item_fields | {"method": f"theorem {arm}"} | fields
        share = np.linspace(0.25, 0.75, 9)
        arrays = {name: add_noise(share, 0.1) for name in ("cosine", "toy_share", "toy_cosine")}
        arrays |= {"original_share": [0.25] * 9, "copies_share": add_noise((share - 0.25) / 2, 0.1)}
        yield item_fields | {"method": "copies", "metrics": {}, "arrays": arrays}
        yield item_fields | {
            "method": "assumptions",
            "metrics": {"key_coherence": add_noise(0.8, 0.1), "score_gap": add_noise(-1.0)},
        }
        arrays = {"fractions": [0.001, 0.1, 1.0], "context": [0.6, 0.9, 1], "without_sink": [0.3, 0.8, 1]}
        yield item_fields | {"method": "concentration", "metrics": {"sink_share_of_context": 0.5}, "arrays": arrays}
        arrays = {
            "bands": [[0, 1], [0, 3]],
            "block_copy": add_noise([-2.5, -3]),
            "block_original": add_noise([-2, -2.25]),
        }
        arrays |= {"patch_layers": [0, 3], "patch": add_noise([-3, -2])}
        metrics = {"vanilla_logprob": -3, "replay_logprob": -2, "ablate_zero_heads": add_noise(-1.0), "logit_gain": 1}
        yield item_fields | {"method": "causal gold", "metrics": metrics, "arrays": arrays}
        yield item_fields | {"method": "head scores", "metrics": {}, "arrays": {"qr/last": [[0, 0.5, 0], [0.25, 0, 0]]}}


def parse_records(records, **settings):
    """Parse format-1 `records` as those of a run with `settings`."""
    return list(map(RecordParser(Manifest(format_version=1, settings=settings)), records))


def write_run(run_directory, records, **settings):
    """Write format-1 `records` and `settings` to `run_directory`, and return it."""
    run_directory.mkdir(parents=True)
    (run_directory / "run.json").write_text(json.dumps({"format_version": 1, "settings": settings}))
    (run_directory / "records-0-of-1.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return run_directory


def write_sweep(run_directory, lengths=(1000, 7000), depths=(0, 0.5), **options):
    """Write a run with one task for each pair of `lengths` and `depths`."""
    cells = itertools.product(lengths, depths)
    tasks = [{"name": f"nq length={length} depth={depth}", "length": length, "depth": depth} for length, depth in cells]
    gains = {method: GAINS[method] for method in ("vanilla", "recontext", "focused", "gold")}
    return write_run(
        run_directory, generate_method_records(gains, [task["name"] for task in tasks], **options), tasks=tasks
    )
