"""Sweeps over the heads and layers of a model, in batches over the cached document. See docs/sweeps.md."""

from probes.sweeps.activations import SweepResult, ablate_heads, ablate_layers, patch_heads, patch_layers
from probes.sweeps.gate import GateGradients, differentiate_gate
from probes.sweeps.paths import patch_paths
from probes.sweeps.prompts import Asked

__all__ = [
    "Asked",
    "GateGradients",
    "SweepResult",
    "ablate_heads",
    "ablate_layers",
    "differentiate_gate",
    "patch_heads",
    "patch_layers",
    "patch_paths",
]
