"""The chart of docs/reference/performance.md."""

from matplotlib.figure import Figure

COLOURS = {"runner_call": "#7fb8a4", "calls": "#14795a", "ADK's SQLite sessions": "#b9bec7", "DBOS": "#6b7280"}


def draw(figures, path):
    chart = Figure(figsize=(9, 5.8), layout="constrained")
    panels = chart.subplots(3, 2, sharex=True, sharey=True).flat
    for figure, panel in zip(figures, panels, strict=True):
        bare = figure.times["bare ADK"]
        added = [(figure.times[name] - bare) / bare for name in COLOURS]
        bars = panel.barh(list(COLOURS), added, color=list(COLOURS.values()))
        panel.bar_label(bars, [f"{share:+.0%}" for share in added], padding=3)
        panel.set_title(figure.measure.partition(":")[0], loc="left", fontsize=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(bottom=False, labelbottom=False, left=False)
        panel.margins(x=0.15)
    panel.invert_yaxis()
    chart.suptitle("Time added to a turn of bare ADK (less is better)", x=0.01, ha="left", fontweight="bold")
    chart.savefig(path, dpi=110)
