"""The probe `mechanism`: which part of a replayed copy changes the answer. See docs/mechanism.md.

`arms` defines each intervention on the gold evidence, `readings` measures the answer position under it,
`direction_patching` tests the answer's direction by layer, and `probe` runs them for a batch of items.
"""

from probes.mechanism.arms import ARMS
from probes.mechanism.probe import Mechanism

__all__ = ["ARMS", "Mechanism"]
