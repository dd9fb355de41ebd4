from .backbone import Backbone
from .document import Document
from .errors import InputError
from .method.head_set import HeadSet
from .method.recipe import Recipe
from .text.evidence_copy import EvidenceCopy
from .text.prompt import Wording
from .text.segments import Segment
from .text.spans import Span

__all__ = ["Backbone", "Document", "EvidenceCopy", "HeadSet", "InputError", "Recipe", "Segment", "Span", "Wording"]
