"""What the log says of a dataset before step 1, so that a wrong column or template shows at once."""

import logging

from mindrl.data.rows import Rows
from mindrl.data.sample import Prompt
from mindrl.data.tokenizer import Tokenizer

log = logging.getLogger("mindrl")

_MOST_PROMPT_CHARACTERS = 600
_MOST_KEY_CHARACTERS = 200


def _shortened(value: object, most: int) -> str:
    """On one line, with control characters escaped. Both ends are kept, since a template shows in both."""
    text = repr(value)
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


def log_preview(label: str, rows: Rows, example: Prompt, tokenizer: Tokenizer) -> None:
    """Log the columns that `rows` are read from, and `example` as the model sees it, with its key."""
    files_by_choice: dict[str, list[str]] = {}
    for table in rows.tables:
        if len(table.table):
            files_by_choice.setdefault(table.describe(), []).append(table.table.name)
    for choice, (first, *others) in files_by_choice.items():
        log.info("%s: in %s%s, %s", label, first, f" and {len(others)} more files" if others else "", choice)
    rendered = _shortened(tokenizer.inner.decode(example.ids.tolist()), _MOST_PROMPT_CHARACTERS)
    key = "no key" if example.answer is None else f"the key {_shortened(example.answer, _MOST_KEY_CHARACTERS)}"
    log.info("%s: %s is %s, with %s", label, example.origin, rendered, key)
