"""An Excel workbook's first sheet as CSV text, which is then read as any other."""

import csv
import io
from functools import lru_cache
from pathlib import Path

from trainer.config.errors import InputError, listing
from trainer.core.engine.host import files, notices


@lru_cache(1)
def sheet_text(path: Path, stamp: tuple[int, ...]) -> str:
    """`stamp` is there so that a file which has changed is read again."""
    calamine = notices.import_extra("python_calamine", "An .xlsx file", "python-calamine")
    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        rows = book.get_sheet_by_index(0).to_python()
    except calamine.CalamineError as error:
        raise InputError(
            f"{path} is a zip archive or a damaged spreadsheet: {files.reason(error)}."
        ) from None
    if others := book.sheet_names[1:]:
        notices.say(
            f"{path}: reading the sheet {book.sheet_names[0]!r}, and not {listing(others)}."
        )
    text = io.StringIO()
    whole = (
        [int(c) if isinstance(c, float) and c.is_integer() else c for c in row] for row in rows
    )
    csv.writer(text, lineterminator="\n").writerows(whole)
    return text.getvalue()
