"""Draws the README's chart from the table of models in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_LEFT, _TOP, _ROW, _PER_RATIO, _WIDTH = 150, 34, 24, 130, 680


def _ratios():
    """Of each workload, against the faster peer."""
    table = (DOCS / "performance.md").read_text("utf-8").split("## Models")[1].split("\n#")[0]
    rows = (line.split(" | ") for line in table.splitlines() if "× |" in line)
    return {name[2:]: min(map(float, re.findall(r"([\d.]+)×", str(rest)))) for name, *rest in rows}


def chart():
    ratios = _ratios()
    bottom, level = _TOP + _ROW * len(ratios), _LEFT + _PER_RATIO
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 24}"'
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">'
        "How many times as fast as the faster of ONNX Runtime and OpenVINO</text>",
    ]
    for i, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        y, length = _TOP + _ROW * i, round(ratio * _PER_RATIO)
        lines += [
            f'<text x="{_LEFT - 8}" y="{y + 14}" text-anchor="end">{name}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{length}" height="18" fill="#3b74b8"/>',
            f'<text x="{_LEFT + max(length, _PER_RATIO) + 6}" y="{y + 14}">{ratio:.2f}×</text>',
        ]
    lines += [
        f'<path d="M{level} {_TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{bottom + 15}" text-anchor="middle">the peer</text>',
    ]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(chart(), "utf-8")
