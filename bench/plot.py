"""Latency against throughput, as SVG: a panel for each Case.panel, and a line for each side."""

import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from model import IOPS, LATENCY
from report import Outcome
from rig import Failed, need

PANEL_PIXELS = (420, 440)
# Okabe and Ito's, which the colour-blind can tell apart. Each line has its own mark too.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#555555")
MARKS = (7, 5, 9, 13, 11, 6)

# For each side, its medians: thousands of operations a second, and microseconds.
Lines = dict[str, list[tuple[float, float]]]


def gnuplot() -> str:
    return need("gnuplot", "gnuplot-nox")


def _panels(outcomes: Sequence[Outcome]) -> dict[str, Lines]:
    panels: dict[str, Lines] = {}
    for outcome in outcomes:
        for side in outcome.samples:
            if outcome.case.panel:
                point = outcome.median(side, IOPS) / 1000, outcome.median(side, LATENCY)
                panels.setdefault(outcome.case.panel, {}).setdefault(side, []).append(point)
    return panels


def _panel_script(title: str, lines: Lines) -> list[str]:
    styles = [f"'-' with linespoints title '{side}' linecolor '{colour}' linewidth 2 "
              f"pointtype {mark} pointsize 0.6"
              for side, colour, mark in zip(lines, COLOURS, MARKS)]
    script = [f"set title '{title}'", "plot " + ", ".join(styles)]
    for points in lines.values():
        script += [*(f"{rate} {latency}" for rate, latency in points), "e"]
    return script


def draw(outcomes: Sequence[Outcome], path: Path) -> None:
    panels = _panels(outcomes)
    if not panels:
        raise Failed("nothing was measured that could be plotted")
    width, height = PANEL_PIXELS
    script = [
        f"set terminal svg size {width * len(panels)},{height} font 'sans-serif,12' noenhanced "
        "background 'white'",
        f"set multiplot layout 1,{len(panels)}",
        "set xlabel 'thousands of 4 KiB random reads a second'",
        "set ylabel 'mean latency, µs'",
        "set xrange [0:*]",
        "set logscale y",
        "set grid linecolor '#dddddd'",
        "set border 3",
        "set tics nomirror",
        # The same room for every key, so that the panels line up.
        "set bmargin 9",
        "set key below vertical maxrows 5 Left reverse samplen 2",
    ]
    for title, lines in panels.items():
        script += _panel_script(title, lines)
    done = subprocess.run([gnuplot()], input="\n".join([*script, "unset multiplot", ""]),
                          capture_output=True, encoding="utf-8", check=False)
    if done.returncode != 0:
        raise Failed(f"gnuplot ended with status {done.returncode}:\n{done.stderr}")
    without_empty_groups = re.sub(r"<g [^>]*>\s*</g>\n", "", done.stdout)
    try:
        path.write_text(without_empty_groups, encoding="utf-8")
    except OSError as error:
        raise Failed(f"cannot write {path}: {error.strerror}") from error
