from matplotlib import pyplot

OURS, THEIRS = "#2563eb", "#9ca3af"


def draw(results, path):
    """`results` has, for each suite, the figures of ours and then of the peer."""
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(7.5, 0.48 * len(results)), layout="constrained")
    for row, figures in enumerate(results.values()):
        (_, ours), (peer, theirs), *_ = figures.items()
        labels = [f"{ours / theirs:.1f}x, {ours:,.0f} msg/s", f"{peer}, {theirs:,.0f} msg/s"]
        bars = axes.barh([row - 0.2, row + 0.2], [ours / theirs, 1], 0.38, color=[OURS, THEIRS])
        axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(range(len(results)), [name.replace("-", " ") for name in results])
    axes.set(xticks=[], xlim=(0, axes.get_xlim()[1] * 1.25), ylim=(len(results) - 0.4, -0.6))
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
