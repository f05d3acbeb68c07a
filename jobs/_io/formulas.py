"""The apostrophe that keeps a spreadsheet from running a CSV's cell. `predict` adds it, and the reader takes it off.

The patterns mean the same to Python, Java and RE2.
"""

from __future__ import annotations

import re

BLANKS = r"[ \t\r\n]*"
LETTER = r"[^\x00-\x40\x5b-\x60\x7b-\xa0]"  # of any script, since functions' names are translated
CALL = rf"{LETTER}[0-9._]*{BLANKS}\("
LINK = r"\||!.|'#"  # to a program, to a sheet, or to a file

# "@ann" and "+49 (0) 30" begin like formulas, and can neither call nor fetch anything. After "=", even a name can.
FORMULA = rf"{BLANKS}(?:=.|[+@-].*?(?:{CALL}|{LINK}))"

# A formula that has apostrophes already gets one more, so that taking one off always restores the text.
NEEDS_GUARD = f"(?s)^('*{FORMULA})"
GUARDED = f"(?s)^'('*{FORMULA})"


def with_guard(text: str) -> str:
    return re.sub(NEEDS_GUARD, r"'\1", text)


def without_guard(text: str) -> str:
    return re.sub(GUARDED, r"\1", text)
