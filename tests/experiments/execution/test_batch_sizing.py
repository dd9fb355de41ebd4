"""Batches shrink with the document's length, so that a run stores its records at bounded intervals."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from experiments.data import Task
from experiments.execution import batch_sizing
from experiments.plan.catalogue import build_measures
from experiments.runner import Job, run_jobs
from experiments.store import RunWriter
from recontext.engine.hardware.batch_limits import get_batch_limits
from recontext.engine.model.dimensions import ModelDimensions
from tests.experiments.run_factories import read_metrics, write_questions
from tests.helpers import tiny_models

GRANITE_350M = SimpleNamespace(device=torch.device("cpu"), dimensions=ModelDimensions(28, 28, 1024, 1024, 8.9e6, 14336))


@pytest.mark.parametrize(
    ("methods", "expected_sizes"), [(["vanilla"], [32, 32, 8]), (["vanilla", "recontext"], [16, 4, 1])]
)
def test_batch_size_falls_with_length_and_work(methods, expected_sizes):
    measures = build_measures(methods, [])
    sizes = [batch_sizing.compute_batch_size(GRANITE_350M, length, measures) for length in (2000, 16000, 128000)]
    assert sizes == expected_sizes


def test_small_batches_give_same_results_and_resume_without_repeating_work(tmp_path, monkeypatch, capsys):
    backbone = tiny_models.get_backbone()
    data = write_questions(tmp_path / "q.jsonl", questions_per_document=6, sentence_count=8)
    jobs = [Job(Task(str(data)), build_measures(["vanilla", "gold"], []))]
    run_jobs(tmp_path / "whole", {}, [backbone], jobs)

    limits = replace(
        get_batch_limits(backbone.device), checkpoint_flops=1000 * backbone.dimensions.estimate_token_flops(200)
    )
    monkeypatch.setattr(batch_sizing, "get_batch_limits", lambda device: limits)
    write_sizes, write = [], RunWriter.write

    def interrupt_third_write(run, records):
        write_sizes.append(len(records))
        if len(write_sizes) == 3:
            raise KeyboardInterrupt
        write(run, records)

    monkeypatch.setattr(RunWriter, "write", interrupt_third_write)
    with pytest.raises(KeyboardInterrupt):
        run_jobs(tmp_path / "parts", {}, [backbone], jobs)
    assert " 8/12 " in capsys.readouterr().err
    run_jobs(tmp_path / "parts", {}, [backbone], jobs)
    assert write_sizes == [4, 4, 4, 4] and " 4/4 " in capsys.readouterr().err
    assert read_metrics(tmp_path / "parts") == pytest.approx(read_metrics(tmp_path / "whole"), abs=1e-5)
