"""HTML tables for notebooks and reports. All values are escaped."""

from __future__ import annotations

import html
from collections.abc import Sequence

MAX_ROWS = 40


def escaped(value: object) -> str:
    # A notebook would typeset the text between two dollar signs as math.
    return html.escape(str(value)).replace("$", "<span>$</span>")


def table(caption: str, header: Sequence[str], rows: Sequence[Sequence[object]], most: int | None = MAX_ROWS) -> str:
    """Render an HTML table. Rows beyond the first `most` are replaced by a line that counts them."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align: left">{escaped(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = [line("td", row) for row in rows[:most]]
    if len(body) < len(rows):
        body.append(line("td", [f"and {len(rows) - len(body):,} more", *[""] * (len(header) - 1)]))
    title = f"<p><b>{escaped(caption)}</b></p>" if caption else ""
    return f"{title}<table><thead>{line('th', header)}</thead><tbody>{''.join(body)}</tbody></table>"
