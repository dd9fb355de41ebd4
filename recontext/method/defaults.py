"""Default hyperparameters. Head scores are defined at these values."""

# The paper's values.
TOP_K = 8
CUE_WINDOW = 8
DECAY = 0.75

SPAN_TOKENS = 128
"""The maximum length of a span. The paper sets no limit."""
SHORTLIST = 16
"""The number of sentences that the `focused` selector reranks."""
MAX_NEW_TOKENS = 64
"""The maximum length of an answer from `ask`."""
