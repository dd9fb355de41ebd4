"""The built-in synthetic tasks."""

import pytest

from recontext import tasks
from tests.helpers.tiny_models import count_tokens


def generate_item(kind, length, depth):
    return tasks.generate(kind, 3, seed=1, length=length, depth=depth, count_tokens=count_tokens)


@pytest.mark.parametrize("kind", tasks.KINDS)
@pytest.mark.parametrize(("length", "depth"), [(400, 0.0), (3000, 0.5), (900, 1.0)])
def test_generated_item_has_the_requested_length_depth_and_gold(kind, length, depth):
    item = generate_item(kind, length, depth)
    (answer_span,) = [span for span in item.evidence if item.answers[0] in span.text]
    assert item == generate_item(kind, length, depth)
    assert item.question == generate_item(kind, 500, None).question
    assert 0.93 * length < count_tokens(item.context) <= length
    assert answer_span.start / len(item.context) == pytest.approx(depth, abs=0.06)
    assert item.context.count(item.answers[0]) == 1
    assert len(item.evidence) == (2 if kind == "twohop" else 1)
