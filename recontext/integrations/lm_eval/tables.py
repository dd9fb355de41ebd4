"""lm-eval's result tables with pytablewriter 0.38, the last release that installs beside chardet 7."""

import pytablewriter


class _MarkdownTableWriter(pytablewriter.MarkdownTableWriter):
    """Adds `headers`, which lm-eval sets, and starts no process pool, which would import the user's script again."""

    headers = property(lambda self: self.header_list, lambda self, names: setattr(self, "header_list", names))

    def __init__(self) -> None:
        super().__init__()
        self._dp_extractor.max_workers = 1


def patch_table_writer() -> None:
    """Replace pytablewriter's Markdown writer, unless it already has the interface that lm-eval uses."""
    if not hasattr(pytablewriter.MarkdownTableWriter, "headers"):
        pytablewriter.MarkdownTableWriter = _MarkdownTableWriter
