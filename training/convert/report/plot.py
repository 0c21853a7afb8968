"""A report's curves, as a plot."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from heedful.training.convert.report.comparison import CURVE, Report
from heedful.training.evals import drawing
from heedful.training.evals.tables import short


def conversion_plot(report: Report) -> Figure:
    figure, [(added, agreement)] = drawing.panels([3.2], 2)
    styles = drawing.styles(report.curves)
    for name, line in report.curves.items():
        shares = [gap.share for gap in line]
        added.plot(shares, [gap.added for gap in line], **styles[name])
        agreement.plot(shares, [gap.agreement for gap in line], **styles[name])
    for axes, label in ((added, "added loss, nats per token"), (agreement, "top-1 agreement with the original")):
        axes.set(xscale="log", xlabel=f"share of the cache's bytes at {short(report.length)}", ylabel=label)
        axes.set_xticks(CURVE, [f"{share:.0%}" for share in CURVE])
        axes.minorticks_off()
    agreement.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    drawing.legend(figure, styles)
    return figure
