"""A summary as headings, tables and sentences, which the terminal and the report both show."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from groot_thor_ros.replay.results import COMPARISONS, Results


class Section(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    caption: str


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def policy_name(policy: dict[str, str]) -> str:
    return f"{policy['source']} ({policy['backend']}, {policy['precision']})"


def sections(summary: dict[str, Any]) -> Iterator[Section]:
    for name in ("against", "live_run"):
        if name in summary:
            yield _comparison(summary, name)
    if summary["mae"] is None:
        return
    rows = [[joint, number(each["mse"]), number(each["mae"])] for joint, each in summary["joints"].items()]
    sources = "; ".join(dict.fromkeys(summary["recorded"].values()))
    caption = f"The first {summary['execution_horizon']} steps of each chunk against {sources}, in {summary['units']}."
    rows.append(["all", number(summary["mse"]), number(summary["mae"])])
    yield Section("Against the demonstrator", ["joint", "MSE", "MAE"], rows, caption)
    if len(summary["episodes"]) > 1:
        rows = [_episode(episode) for episode in summary["episodes"]]
        yield Section("By episode", ["episode", "inferences", "MSE", "MAE", "worst joint", "its MAE"], rows, "")


def facts(results: Results, summary: dict[str, Any]) -> Iterator[str]:
    latency, count = results.latency, len(summary["episodes"])
    yield (
        f"{summary['inferences']} inferences in {count} episode{'s' * (count != 1)}. Latency: median "
        f"{latency.percentile(50, 0):.1f} ms, p99 {latency.percentile(99, 0):.1f} ms, worst {latency.most[0]:.1f} ms."
    )
    if frames := summary["frames"]:
        counts = (f"{key} {summary['dropped_frames'][key]} (beside {frames[key]} recorded)" for key in frames)
        yield f"Dropped frames: {', '.join(counts)}."
    if limited := summary["limited_commands"]:
        yield f"Commands changed by a limit: {', '.join(f'{name} {count}' for name, count in limited.items())}."


def warnings(summary: dict[str, Any]) -> Iterator[str]:
    for cause, fault in summary["faults"].items():
        times = "once," if fault["count"] == 1 else f"{fault['count']} times, first"
        yield f"the node would have stopped {times} at {when(summary, fault['first_at'])} ({cause}): {fault['message']}"
    yield from summary["notes"]


def verdict(summary: dict[str, Any]) -> str | None:
    if not (check := summary.get("check")):
        return None
    return (
        f"{'PASSED' if check['passed'] else 'FAILED'}: the largest mean error against "
        f"{COMPARISONS.get(check['of'], 'the demonstrator')} is {number(check['error'])}, of {check['joint']}; "
        f"--max-error is {check['max_error']:g}."
    )


def when(summary: dict[str, Any], moment: dict[str, Any]) -> str:
    return f"{moment['time']:.2f} s" + f" in episode {moment['episode']}" * (len(summary["episodes"]) > 1)


def _episode(episode: dict[str, Any]) -> list[str]:
    joint, worst = max(episode["joints"].items(), key=lambda entry: entry[1]["mae"] or 0)
    counts = [str(episode["episode"]), str(episode["inferences"])]
    return [*counts, number(episode["mse"]), number(episode["mae"]), joint, number(worst["mae"])]


def _comparison(summary: dict[str, Any], name: str) -> Section:
    columns, rows, overall = ["joint", "cosine", "mean (L1)", "p99", "worst", "worst at"], [], summary[name]
    caption = (
        f"On the same noise, in {summary['units']}. Whole chunks: cosine {overall['cosine']:.6f} "
        f"(least {overall['least_cosine']:.6f}), L1 {number(overall['l1'])}."
    )
    for joint, errors in summary["joints"].items():
        each = errors[name]
        sizes = [number(each[size]) for size in ("mean", "p99", "worst")]
        rows.append([joint, f"{each['cosine']:.6f}", *sizes, when(summary, each["worst_at"]) if each["worst"] else "-"])
        if name == "against":
            rows[-1] += [number(errors["seed_spread"][size]) for size in ("mean", "p99")]
    if name == "live_run":
        return Section("Against the chunks of the recorded run", columns, rows, caption)
    spread = summary["seed_spread"]["l1"]
    share = f", so the difference is {100 * overall['l1'] / spread:.3g}% of what noise alone does" if spread else ""
    caption += f" Two noise seeds differ by L1 {number(spread)}{share}."
    return Section(
        f"Against {policy_name(summary['other_policy'])}", [*columns, "seed mean", "seed p99"], rows, caption
    )
