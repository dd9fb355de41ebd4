"""Timings of a head ablation sweep against `TransformerBridge`, and of attribution against a log-probability."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from experiments.bench.timing import summarise_case, time_call
from experiments.bench.workload import Workload
from probes.sweeps import Asked, ablate_heads
from recontext.backbone import Backbone
from recontext.engine import Head


def build_bridge(backbone: Backbone) -> Any:
    """Build a `TransformerBridge` that modifies the model of `backbone` in place, which makes `backbone` unusable."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = backbone.model
    model.set_attn_implementation("eager")
    return build_bridge_from_module(
        model, type(model).__name__, hf_config=model.config, dtype=model.dtype, device=model.device
    )


def time_sweeps(workload: Workload, repeats: int) -> dict[str, Any]:
    """Time attribution and both sweeps `repeats` times. `workload.backbone` is unusable afterwards.

    The engine's sweep is timed in full, including its prefill. The bridge needs one full forward pass per head, so one
    pass is timed per repeat and multiplied by the number of heads.
    """
    backbone = workload.backbone
    heads = backbone.all_heads
    question, answer = workload.items[0].question, workload.items[0].answers[0]
    document = backbone.read(workload.text)
    document.attribution(question, answer)  # the first call also splits the sentences
    logprob_seconds = _time_repeats(lambda: document.logprob(question, answer), repeats)
    attribution_seconds = _time_repeats(lambda: document.attribution(question, answer), repeats)

    sweeps = []

    def run_sweep() -> None:
        sweeps.append(ablate_heads(Asked(backbone.read(workload.text), question), answer))

    sweep_seconds = _time_repeats(run_sweep, repeats)
    sweep = sweeps[0]

    answer_ids = document.prompt.answer_ids(answer)
    input_ids = torch.tensor([document.token_ids(question) + answer_ids[:-1]], device=backbone.device)
    strongest_head = max(heads, key=lambda head: abs(sweep.effects[head]))
    bridge = build_bridge(backbone)
    run_bridge = partial(_ablate_with_bridge, bridge, input_ids, answer_ids, strongest_head, len(document.ids))
    difference = abs(run_bridge() - (sweep.logprob + float(sweep.effects[strongest_head])))
    bridge_seconds = [len(heads) * seconds for seconds in _time_repeats(run_bridge, repeats)]

    bridge_case_name = f"the bridge's sweep of {len(heads)} heads (scaled from one)"
    cases = [
        summarise_case("attribution", attribution_seconds, "logprob", logprob_seconds),
        summarise_case(bridge_case_name, bridge_seconds, "our sweep", sweep_seconds),
        summarise_case("our sweep, with its prefill", sweep_seconds, "logprob", logprob_seconds),
    ]
    return {"tokens": len(document.ids), "repeats": repeats, "sweeps": cases, "logprob_difference": difference}


def _ablate_with_bridge(bridge: Any, input_ids: Tensor, answer_ids: list[int], head: Head, start: int) -> float:
    """Return the mean log-probability of `answer_ids`, with the output of `head` zeroed from position `start`."""
    layer, head_index = head

    def zero_head(z: Tensor, hook: Any) -> Tensor:
        z[:, start:, head_index] = 0
        return z

    with torch.no_grad():
        logits = bridge.run_with_hooks(input_ids, fwd_hooks=[(f"blocks.{layer}.attn.hook_z", zero_head)])
    logprobs = logits[0, -len(answer_ids) :].float().log_softmax(-1)
    return float(logprobs[range(len(answer_ids)), answer_ids].mean())


def _time_repeats(function: Callable[[], Any], repeats: int) -> list[float]:
    return [time_call(function) for _ in range(repeats)]
