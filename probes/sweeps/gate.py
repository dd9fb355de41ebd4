"""The derivative of a readout with respect to a gate on the copies, split by layer, head and copy."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np
from torch import Tensor

from probes.sweeps.prompts import Asked, EncodedPrompt
from recontext.engine import compute_score_gradients
from recontext.errors import InputError


@dataclass(frozen=True)
class GateGradients:
    """A readout F at one gate t, and the terms of dF / d ln t."""

    value: float
    """F."""
    terms: np.ndarray
    """[layer, head, copy]: the sum of λ (1 - λ) <dF/do, o_E - o_C> over the tokens after the copy."""

    @property
    def total(self) -> float:
        """dF / d ln t, the sum of `terms`."""
        return float(self.terms.sum())


def differentiate_gate(
    asked: Asked, answer: str, gate: float = 1.0, readout: Callable[[Tensor], Tensor] | None = None
) -> GateGradients:
    """Differentiate a readout with respect to the logarithm of the copies' gate, in one backward pass.

    Args:
        asked: The prompt. Its pool may hold spans and copies.
        answer: The answer that follows the prompt.
        gate: The gate t at which to differentiate. It multiplies each copy's `EvidenceCopy.gate`.
        readout: Maps the float32 logits that predict the answer, [token, vocabulary], to a scalar tensor. It may also
            use activations that the caller's hooks stored in the pass. Default: the answer's mean log-probability.

    Returns:
        The readout's value, and each head's term for each copy. A recurrent layer's terms are zero.

    Raises:
        InputError: The pool is empty, `gate` is negative or not finite, or `readout` gives no differentiable scalar.
    """
    if not isinstance(gate, Real) or isinstance(gate, bool) or not 0 <= gate < math.inf:
        raise InputError(f"gate must be a finite number of at least 0, got {gate!r:.60}.")
    if readout is not None and not callable(readout):
        raise InputError(f"readout must be a function of the logits, or None, got {readout!r:.60}.")
    prompt = EncodedPrompt(asked, answer)
    if not prompt.suffix.copies:
        raise InputError(
            "The pool of asked is empty, so there is no copy to gate. Pass Asked(document, question, pool)."
        )
    gradients = compute_score_gradients(
        asked.document, prompt.suffix_ids, prompt.answer_ids, copies=prompt.suffix.copies, gate=gate, readout=readout
    )
    return GateGradients(gradients.value, gradients.copies.numpy())
