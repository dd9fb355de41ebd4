"""A backbone with a recipe as a model of lm-evaluation-harness. Importing this registers it as `recontext`."""

try:
    import lm_eval.models  # noqa: F401  # lm-eval registers its own models only while its registry is empty.
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Install the extra: pip install -e ".[lm-eval]".', name=error.name) from error

from recontext.integrations.lm_eval.model import ReContextLM
from recontext.integrations.lm_eval.tables import patch_table_writer

patch_table_writer()

__all__ = ["ReContextLM"]
