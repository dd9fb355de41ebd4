from .attention.prefix_edits import SpanEdit
from .attention.readout import Cue, Readout, build_decayed_cue, build_uniform_cue
from .cache.annotated_tokens import CacheSlice, CopyEdit, annotate_copy, get_copy_edit
from .cache.kv_cache import KVCache
from .cache.path_store import PathStore, insert_paths
from .context import Context
from .context_length import WINDOW_REMEDY
from .forward.cursor import DecodingCursor
from .forward.decoding import advance_replies, compute_token_logprobs
from .forward.generation_state import GenerationState
from .forward.sampling import THINKING_SAMPLING, Sampling
from .forward.suffix_pass import Observation
from .hardware.devices import copy_to_device, get_synchronized_time
from .hardware.upcast_matmul import iterate_float32_rows
from .linearization import KeyRange, KeyTerms, Linearization, linearize_attention
from .model.architectures import get_longrope_threshold
from .model.hooked_model import HookedModel
from .model.score_bias import ScoreBias
from .model.spec import Head
from .model.torch_hooks import suspend_torch_hooks
from .patching import CachePoint, Patch, PatchPoint, PatchRunner, compute_patch_effects
from .score_gradients import compute_score_gradients

__all__ = [
    "THINKING_SAMPLING",
    "WINDOW_REMEDY",
    "CachePoint",
    "CacheSlice",
    "Context",
    "CopyEdit",
    "Cue",
    "DecodingCursor",
    "GenerationState",
    "Head",
    "HookedModel",
    "KVCache",
    "KeyRange",
    "KeyTerms",
    "Linearization",
    "Observation",
    "Patch",
    "PatchPoint",
    "PatchRunner",
    "PathStore",
    "Readout",
    "Sampling",
    "ScoreBias",
    "SpanEdit",
    "advance_replies",
    "annotate_copy",
    "build_decayed_cue",
    "build_uniform_cue",
    "compute_patch_effects",
    "compute_score_gradients",
    "compute_token_logprobs",
    "copy_to_device",
    "get_copy_edit",
    "get_longrope_threshold",
    "get_synchronized_time",
    "insert_paths",
    "iterate_float32_rows",
    "linearize_attention",
    "suspend_torch_hooks",
]
