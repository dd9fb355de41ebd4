"""A run resumes only under the hooks and the config that its results were measured with."""

import math
from contextlib import nullcontext

import pytest

from experiments.data import Task
from experiments.plan.catalogue import build_measures
from experiments.runner import Job, run_jobs
from experiments.summary import summarise
from recontext import InputError
from tests.experiments.run_factories import read_file_bytes, read_records
from tests.helpers import tiny_models


def add_point_hook(gain):
    return tiny_models.get_backbone().hooks(fwd_hooks=[("blocks.1.hook_attn_out", lambda output, hook: gain * output)])


def add_torch_hook(gain):
    return (
        tiny_models.get_backbone()
        .model.model.layers[1]
        .mlp.register_forward_hook(lambda module, inputs, output: gain * output)
    )


def run_vanilla(output_directory, limit, backbone=None):
    job = Job(Task("builtin:needle", limit=limit, length=120, max_new_tokens=1), build_measures(["vanilla"]))
    run_jobs(output_directory, {"command": "eval"}, [backbone or tiny_models.get_backbone()], [job])


@pytest.mark.parametrize("add_hook", [add_point_hook, add_torch_hook])
def test_run_resumes_only_under_the_same_hooks(tmp_path, add_hook):
    with add_hook(2.0):
        run_vanilla(tmp_path, 1)
    before = read_file_bytes(tmp_path)
    for create_context in (nullcontext, lambda: add_hook(5.0)):
        with create_context(), pytest.raises(InputError, match=r"different run: .* model llama\.(torch_)?hooks"):
            run_vanilla(tmp_path, 2)
    assert read_file_bytes(tmp_path) == before
    with add_hook(2.0):
        run_vanilla(tmp_path, 2)
    assert len(read_records(tmp_path)) == 2


def test_hooked_run_is_not_compared_with_a_clean_run_as_one_model(tmp_path):
    run_vanilla(tmp_path / "clean", 1)
    with add_torch_hook(2.0):
        run_vanilla(tmp_path / "hooked", 1)
    with pytest.raises(InputError, match="torch_hooks"):
        summarise(tmp_path / "clean", tmp_path / "hooked")


def test_run_resumes_with_an_infinite_config_value_but_not_with_a_changed_one(tmp_path):
    for limit in (1, 2):
        run_vanilla(tmp_path, limit, tiny_models.build_backbone("granite-4", time_step_limit=(0.0, math.inf)))
    assert len(read_records(tmp_path)) == 2
    with pytest.raises(InputError, match=r"different run: .*\.config"):
        run_vanilla(tmp_path, 3, tiny_models.build_backbone("granite-4", time_step_limit=(0.0, 1.0)))
