"""Resolution of TransformerLens's `names_filter`, with an error that lists the hook points of the model."""

import re
from collections.abc import Callable, Collection, Sequence

from recontext.engine.model.lens_config import LensConfig
from recontext.errors import InputError

NamesFilter = str | Collection[str] | Callable[[str], bool] | None
_FLAGS_BY_POINT = {
    "hook_q_input": "use_split_qkv_input",
    "hook_k_input": "use_split_qkv_input",
    "hook_v_input": "use_split_qkv_input",
    "hook_mlp_in": "use_hook_mlp_in",
}
"""The hook points that only a name selects, unless their flag in `LensConfig` is set."""


def select_hook_names(
    names_filter: NamesFilter, all_names: Collection[str], cfg: LensConfig, attention_layers: Sequence[int]
) -> list[str]:
    """Return the names that `names_filter` selects. Raise InputError if it selects none, or one not in `all_names`."""
    if names_filter is None:
        names = [name for name in all_names if cfg.use_attn_result or not name.endswith("hook_result")]
        return _remove_disabled_names(names, cfg)
    if callable(names_filter):
        names = _remove_disabled_names([name for name in all_names if names_filter(name)], cfg)
    else:
        names = [names_filter] if isinstance(names_filter, str) else list(names_filter)
    if unknown_names := [name for name in names if name not in all_names]:
        problem = f"There is no hook point {unknown_names[0]!r}"
    elif not names:
        problem = "The filter matches no hook point" if callable(names_filter) else "The list of hook names is empty"
    else:
        return names
    raise InputError(f"{problem}. {_format_hook_names(all_names, cfg.n_layers, attention_layers)}")


def _remove_disabled_names(names: list[str], cfg: LensConfig) -> list[str]:
    """Return the `names` whose flag in `cfg` is set or that have none. Raise InputError if that removes them all."""
    flags = {name: _FLAGS_BY_POINT.get(name.rpartition(".")[2]) for name in names}
    enabled_names = [name for name, flag in flags.items() if flag is None or getattr(cfg, flag)]
    if names and not enabled_names:
        raise InputError(
            f"The filter matches only disabled hook points, such as {names[0]!r}. "
            f"Call set_{flags[names[0]]}(True), or pass their names."
        )
    return enabled_names


def _format_hook_names(all_names: Collection[str], layer_count: int, attention_layers: Sequence[int]) -> str:
    patterns = dict.fromkeys(re.sub(r"^blocks\.\d+", "blocks.N", name) for name in all_names)
    layer_range = f"N from 0 to {layer_count - 1}"
    if len(attention_layers) < layer_count:
        layer_range += f" (attn only in {', '.join(map(str, attention_layers))})"
    return f"These exist, for {layer_range}: {', '.join(patterns)}."
