"""The `Measure` interface, and the probes, which measure a model's internals. See docs/probes.md.

Each probe is a `measure.Probe` subclass in a module of its own, and is discovered by its `name`. `interventions` and
`sweeps` edit activations, and `common` holds the utilities that several probes share.
"""

__all__ = [
    "alignment",
    "common",
    "head_recall",
    "head_scores",
    "interventions",
    "measure",
    "measurement",
    "mechanism",
    "sentence_attribution",
    "sweeps",
]
