import pytest

from experiments.report.marker import REPORT, add_marker, build_marker_check
from experiments.storage.overwrite_check import build_json_keys_check, write_output
from recontext.errors import InputError
from tests.experiments.fixtures.fake_worker import write_fake_run


@pytest.mark.parametrize(
    ("content", "is_previous_output"),
    [
        (add_marker("1", "table", REPORT), build_marker_check(REPORT)),
        ('{"a": 1, "b": 2}', build_json_keys_check("a", "b")),
    ],
)
def test_write_output_replaces_only_an_earlier_output_or_an_empty_file(tmp_path, content, is_previous_output):
    output_path, user_path = tmp_path / "new" / "output_path", tmp_path / "user_path"
    write_output(output_path, "", is_previous_output)
    write_output(output_path, content, is_previous_output)
    write_output(output_path, content.replace("1", "7"), is_previous_output)
    assert "7" in output_path.read_text()
    for text in ('{"a": 1}', f"A book.\n{content}", "[" * 100_000):
        user_path.write_text(text)
        with pytest.raises(InputError, match="not an earlier output"):
            write_output(user_path, content, is_previous_output)
        assert user_path.read_text() == text


@pytest.mark.parametrize("name", ["run.json", "records-0-of-1.jsonl", "records-1-of-2.jsonl", "records.jsonl.gz"])
def test_write_output_rejects_run_filenames_also_through_a_link(tmp_path, name):
    write_fake_run(tmp_path / "run", item_count=1)
    (tmp_path / "link").symlink_to(tmp_path / "run" / name)
    for path in (tmp_path / "run" / name, tmp_path / "link"):
        with pytest.raises(InputError, match="would damage the run"):
            write_output(path, "text", lambda path: True)
