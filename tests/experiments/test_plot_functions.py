"""`plot_toy` and `plot_sweep` draw the values that they receive."""

import numpy as np
import pytest

from experiments.figures import plot_sweep, plot_toy
from recontext.errors import InputError
from toy_memory import Dynamics, replay


def test_plot_toy_draws_each_memory_at_each_swept_value():
    memories = {"weak": [0.3, 0, 0], "confident": [4, 0]}
    figure = plot_toy(memories, 3, cue="query", copy_bonus=np.array([0, 1.5]))
    expected = [
        replay(scores, 3, Dynamics("query", copy_bonus=bonus)) for scores in memories.values() for bonus in (0, 1.5)
    ]
    for axes, name in zip(figure.axes, ("cosine", "answer_weight"), strict=True):
        np.testing.assert_allclose([line.get_ydata() for line in axes.lines], [getattr(run, name) for run in expected])
    assert figure.legends[0].get_texts()[-1].get_text().strip() == "confident, copy_bonus = 1.5"


def test_plot_sweep_draws_layers_as_rows():
    values = np.array([[1, -2, np.nan], [0, 3, 4]])
    axes = plot_sweep(values).axes[0]
    np.testing.assert_array_equal(axes.collections[0].get_array().filled(np.nan), values)
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("head", "layer")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_toy([1, 0], bonus=2), "no field 'bonus'"),
        (lambda: plot_toy([1, 0], copy_bonus=[1, -1]), "copy_bonus must be"),
        (lambda: plot_toy([1, 0], beta=[]), "must not be empty"),
        (lambda: plot_toy([[1, 0], [2, 0]]), "as a dict"),
        (lambda: plot_sweep(np.zeros((2, 3, 4))), r"got shape \(2, 3, 4\)"),
    ],
)
def test_invalid_argument_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
