"""Tasks for lm-eval whose records are generated here, so that no test needs the network."""

from datasets import Dataset

from tests.helpers import tiny_models

CONTEXTS = [tiny_models.make_item(index=index, length=150).context for index in range(2)]
RECORDS = [
    {"context": CONTEXTS[index], "question": question, "choices": ["Oslo", "the old mill", "7"], "answer": 1}
    for index, question in [(0, "Who built it?"), (1, "Where is it?"), (0, "In which year was that?")]
]
_PROMPT = "Read this.\n\n{{context}}\n\nQuestion: {{question}}\nAnswer:"
_GENERATION = {"max_gen_toks": 8, "until": ["ed", "\n\n"], "do_sample": False}


def load_records(**_):
    """Return `RECORDS` as a task's `custom_dataset` does."""
    return {"test": Dataset.from_list(RECORDS)}


def build_task_configs():
    """Return the config of a task for each type of request."""
    common = {"custom_dataset": load_records, "test_split": "test", "doc_to_text": _PROMPT, "num_fewshot": 0}
    generation = {"doc_to_target": "{{choices[answer]}}", "generation_kwargs": dict(_GENERATION)}
    return [
        common
        | {"task": "choice", "output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
        common | generation | {"task": "generation", "output_type": "generate_until", "gen_prefix": "It is"},
        common | {"task": "rolling", "output_type": "loglikelihood_rolling", "doc_to_target": "{{context}}"},
    ]
