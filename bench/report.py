"""A case's samples, summed up against its goals."""

from dataclasses import dataclass, field
from statistics import median

from model import Case, Goal, Metric, Sample

OURS = "farblock"


@dataclass
class Outcome:
    case: Case
    # For each side, one sample for each round.
    samples: dict[str, list[Sample]] = field(default_factory=dict)
    # For each side that did not run, why.
    absent: dict[str, str] = field(default_factory=dict)

    def rival(self, goal: Goal) -> str | None:
        """The best of the goal's peers that ran."""
        ran = [peer for peer in goal.peers() if peer in self.samples]
        best = max if goal.metric.more_is_better else min
        return best(ran, key=lambda peer: self.median(peer, goal.metric)) if ran else None

    def median(self, side: str, metric: Metric) -> float:
        return median(sample[metric] for sample in self.samples[side])

    def values(self, goal: Goal) -> list[float]:
        """One for each round, so that both figures of a ratio saw the same machine."""
        ours = [sample[goal.metric] for sample in self.samples.get(OURS, [])]
        if goal.against is None:
            return ours
        rival = self.rival(goal)
        theirs = [sample[goal.metric] for sample in self.samples[rival]] if rival else []
        return [our / their for our, their in zip(ours, theirs)]

    def missed(self) -> bool:
        return any(self.values(goal) and not goal.met_by(median(self.values(goal)))
                   for goal in self.case.goals)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _goal_line(outcome: Outcome, goal: Goal) -> str:
    times = "x" if goal.against else ""
    subject = goal.metric.name
    if goal.against:
        subject += f" against {outcome.rival(goal) or ' or '.join(goal.peers())}"
    ran = sum(peer in outcome.samples for peer in goal.peers())
    if ran > 1:
        subject += f" (the best of {ran})"
    values = outcome.values(goal)
    if not values:
        return f"{subject}: not measured"
    line = (f"{subject}: {_number(median(values))}{times}"
            f" ({_number(min(values))} to {_number(max(values))})")
    bounds = [f"{words} {bound:g}{times}" for words, bound in
              (("at least", goal.at_least), ("at most", goal.at_most)) if bound is not None]
    if not bounds:
        return line
    verdict = "met" if goal.met_by(median(values)) else "MISSED"
    return f"{line}; goal {' and '.join(bounds)}: {verdict}"


def as_text(outcome: Outcome) -> str:
    lines = [f"{outcome.case.name}: {outcome.case.title}"]
    metrics = list(dict.fromkeys(metric for runs in outcome.samples.values() for metric in runs[0]))
    rows = [["", *(metric.name for metric in metrics)]]
    for side, runs in outcome.samples.items():
        rows.append([side, *(_number(outcome.median(side, metric)) if metric in runs[0] else ""
                             for metric in metrics)])
    widths = [max(len(cell) for cell in column) for column in zip(*rows)]
    for row in rows if metrics else []:
        cells = [cell.rjust(width) for cell, width in zip(row[1:], widths[1:])]
        lines.append("  " + "   ".join([row[0].ljust(widths[0]), *cells]))
    lines += [f"  {side} did not run: {why}" for side, why in outcome.absent.items()]
    lines += [f"  {_goal_line(outcome, goal)}" for goal in outcome.case.goals]
    return "\n".join(lines) + "\n"


def as_json(outcome: Outcome) -> dict[str, object]:
    return {
        "name": outcome.case.name,
        "title": outcome.case.title,
        "samples": {side: [{metric.name: value for metric, value in run.items()} for run in runs]
                    for side, runs in outcome.samples.items()},
        "absent": outcome.absent,
        "goals": [{"metric": goal.metric.name, "against": outcome.rival(goal) or goal.against,
                   "at_least": goal.at_least, "at_most": goal.at_most,
                   "values": outcome.values(goal)}
                  for goal in outcome.case.goals],
    }
