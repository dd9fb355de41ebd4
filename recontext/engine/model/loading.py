"""Loading of a Hugging Face config, tokenizer, model and adapter, from the hub or a directory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from recontext.engine.hardware.devices import explain_out_of_memory, resolve_device, resolve_dtype
from recontext.engine.model.architectures import get_context_length, validate_architecture
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError

_UNUSED_TENSOR_SUFFIXES = (
    "attn.bias",
    "attention.bias",
    ".masked_bias",
    ".inv_freq",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)
"""Causal masks and rotary frequencies that old checkpoints stored, and scales for a quantized key/value cache."""


@contextmanager
def _translate_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        if isinstance(error.__cause__, GatedRepoError):
            cause = "it is gated. Accept its licence on huggingface.co, then run `hf auth login`."
        else:
            detail = str(error).strip().partition("\n")[0]
            cause = f"it is not a model directory or an accessible causal language model on the hub. ({detail})"
        raise InputError(f"Cannot load the model {name}: {cause}") from error


def _get_base_model_spec(spec: ModelSpec) -> ModelSpec | None:
    """Return the spec of the base model if `spec` names a directory that holds only an adapter, else None."""
    directory = Path(spec.model)
    if not (directory / "adapter_config.json").exists() or (directory / "config.json").exists():
        return None
    if find_spec("peft") is None:
        raise InputError(f"{spec.model} holds a PEFT adapter, which needs peft: pip install peft.")
    from peft import PeftConfig

    with _translate_loading_errors(spec.model):
        adapter = PeftConfig.from_pretrained(spec.model)
    if not adapter.base_model_name_or_path:
        raise InputError(
            f"{spec.model} holds a PEFT adapter that names no base model. Merge it into that with `merge_and_unload` "
            "and save it, or load it with peft and pass it to `Backbone(model, tokenizer)`."
        )
    return replace(spec, model=adapter.base_model_name_or_path, revision=spec.revision or adapter.revision)


def load_config(spec: ModelSpec) -> Any:
    """Load the config of `spec` and apply YaRN, without downloading weights."""
    spec = _get_base_model_spec(spec) or spec
    with _translate_loading_errors(spec.model):
        config = AutoConfig.from_pretrained(spec.model, revision=spec.revision, trust_remote_code=False)
    validate_architecture(config, spec.model)
    return apply_yarn_scaling(config, spec)


def apply_yarn_scaling(config: Any, spec: ModelSpec) -> Any:
    """Apply the YaRN options of `spec` to `config` in place, and return it."""
    if spec.yarn_factor is None:
        return config
    text_config = config.get_text_config()
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("default", "yarn"):
        raise InputError(
            f"YaRN needs one plain rotary embedding, which {spec.model} does not have. "
            f"Remove yarn_factor={spec.yarn_factor}."
        )
    original_length = spec.yarn_original or rope.get("original_max_position_embeddings") or get_context_length(config)
    text_config.rope_parameters = rope | {
        "rope_type": "yarn",
        "factor": float(spec.yarn_factor),
        "original_max_position_embeddings": original_length,
    }
    text_config.max_position_embeddings = int(spec.yarn_factor * original_length)
    return config


def resolve_revision(spec: ModelSpec) -> str | None:
    """Return the commit of a downloaded hub model, or None if `spec` names a directory."""
    if Path(spec.model).exists():
        return None
    config_path = try_to_load_from_cache(spec.model, "config.json", revision=spec.revision)
    return Path(config_path).parent.name if isinstance(config_path, str) else None


def load_tokenizer(spec: ModelSpec) -> Any:
    """Load the tokenizer of `spec`. An adapter without one uses its base model's."""
    if not Path(spec.model, "tokenizer_config.json").exists():
        spec = _get_base_model_spec(spec) or spec
    with _translate_loading_errors(spec.model):
        return AutoTokenizer.from_pretrained(spec.model, revision=spec.revision, trust_remote_code=False)


def _get_auto_class(config: Any) -> Any:
    """Return the class that loads `config`. Some language models, such as Mistral 3, have only a multimodal one."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _load_adapter(base_model: Any, directory: str) -> Any:
    from peft import PeftModel

    with _translate_loading_errors(directory):
        try:
            return PeftModel.from_pretrained(base_model, directory, strict_adapter_check="error")
        except RuntimeError as error:
            raise InputError(
                f"The adapter in {directory} does not fit {base_model.name_or_path}: {error!s:.300}"
            ) from error


def _find_dropped_tensors(model: Any, unexpected_keys: Iterable[str]) -> list[str]:
    """Return the checkpoint's unused tensors that belong to a loaded block or matrix, such as quantization scales.

    The tensors of parts that were not loaded at all, such as a vision tower or a value head, do not count.
    """
    base_prefix = f"{model.base_model_prefix}."
    prefixes = tuple(
        f"{name}.".removeprefix(base_prefix)
        for name, module in model.named_modules()
        if name.rpartition(".")[2].isdigit() or "weight" in module._parameters
    )
    keys = (key for key in unexpected_keys if not key.endswith(_UNUSED_TENSOR_SUFFIXES))
    return sorted(key for key in keys if key.removeprefix(base_prefix).startswith(prefixes))


def load_model(spec: ModelSpec) -> Any:
    """Load the model of `spec`. Raise InputError if its checkpoint lacks weights, or has some that it would ignore."""
    if base_spec := _get_base_model_spec(spec):
        return _load_adapter(load_model(base_spec), spec.model)
    device = resolve_device(spec.device)
    config = load_config(spec)
    with _translate_loading_errors(spec.model), explain_out_of_memory():
        model, loading_info = _get_auto_class(config).from_pretrained(
            spec.model,
            config=config,
            revision=spec.revision,
            dtype=resolve_dtype(spec.dtype, device),
            device_map=spec.device_map or device,
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"{spec.model} lacks {len(missing_keys)} of a causal model's weights, such as {missing_keys[0]}. "
            "Load a checkpoint that was saved from a causal language model."
        )
    if dropped_keys := _find_dropped_tensors(model, loading_info["unexpected_keys"]):
        raise InputError(
            f"{spec.model} has {len(dropped_keys)} tensors that {type(model).__name__} would ignore, "
            f"such as {dropped_keys[0]}, so its output would be wrong. Correct its config.json (a quantized checkpoint "
            "needs a quantization_config that transformers supports), or load an unquantized checkpoint."
        )
    return model
