"""Matplotlib figures of the studies of refinement and contraction."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from bayes_fem.plot.figures import panels
from bayes_fem.studies import ConstantsStudy, ContractionStudy, GrowthStudy, RefinementStudy
from bayes_fem.studies.orders import Convergence


def refinement(study: RefinementStudy, level: int) -> Figure:
    """Plot the errors of the mean and the sd against h, and mark the mesh number `level`."""
    assert study.trace is not None
    figure, (judged, others) = _two_panels()
    verdict, sizes = study.verdict(level), study.sizes
    for name, each, error in (
        ("mean", study.l2, verdict.mean),
        ("sd", study.trace.std, verdict.std),
    ):
        least, most = np.transpose([each.error_range(index) for index in range(len(sizes))])
        shown = np.where(least > 0, least, np.nan) / verdict.sd
        (line,) = judged.plot(sizes, shown, "o-", label=_with_order(name, each))
        judged.vlines(sizes, least / verdict.sd, most / verdict.sd, color=line.get_color())
        judged.axhline(error.tolerance, color=line.get_color(), ls="--", label=f"allowed in {name}")
    judged.axvline(sizes[level], color="0.5", linestyle=":", label="the given mesh")
    judged.set_title("error, as a share of the posterior sd", y=1)
    curves = {"L²": study.l2, "H¹": study.h1}
    for name, each in (curves | {f"X^{eta:g}": each for eta, each in study.scale.items()}).items():
        errors = [error or np.nan for error in each.errors]
        others.plot(sizes, errors, "o-", label=_with_order(name, each))
    others.set_title("distance of the mean from the reference", y=1)
    for panel in (judged, others):
        _logarithmic(panel, "h", sizes)
        _legend_below(panel)
    return figure


def well_posedness(constants: ConstantsStudy, growth: GrowthStudy | None) -> Figure:
    """Plot the constants of the assumptions against the modes, and any norms of B⁻¹ against λ."""
    figure, (of_constants, of_growth) = _two_panels()
    counts = [level.modes for level in constants.levels]
    for name in constants.levels[0].assumptions:
        values = [level.assumptions[name] for level in constants.levels]
        grows = name in constants.growing
        style = {"color": "black", "linewidth": 2.5} if grows else {"linewidth": 1, "markersize": 3}
        of_constants.plot(counts, values, "o-", label=name + ", grows" * grows, **style)  # type: ignore[arg-type]
    of_constants.set_title("constants of Assumptions 3.1, which should level off", y=1)
    _logarithmic(of_constants, "modes", counts)
    _legend_below(of_constants)
    if growth is None:
        of_growth.remove()
        return figure
    for name, case in growth.cases.items():
        of_growth.plot(growth.lams, np.divide(case.norms, case.proved), "o-", label=name)
    of_growth.set_title("norms of B⁻¹, as shares of their proved bounds", y=1)
    _logarithmic(of_growth, "λ", growth.lams)
    of_growth.set(yscale="linear", ylim=(0, 1.05))
    _legend_below(of_growth)
    return figure


def contraction(study: ContractionStudy) -> Figure:
    """Plot the terms of the squared posterior contraction, and the mean's errors, against n.

    Points that the mesh does not resolve are hollow, and are left out of the fitted slopes.
    """
    figure, (of_parts, of_norms) = panels(2)
    points = study.points
    n, resolved = np.array([p.n for p in points]), np.array([p.is_resolved for p in points])

    def draw(panel: Axes, values: Sequence[float], label: str, predicted: float | None) -> None:
        heights = np.array(values)
        (dots,) = panel.loglog(n[resolved], heights[resolved], "o", label=label)
        panel.loglog(n[~resolved], heights[~resolved], "o", color=dots.get_color(), mfc="none")
        if predicted is not None:
            anchor = resolved if resolved.any() else ~resolved
            offset = np.mean(np.log(heights[anchor]) + predicted * np.log(n[anchor]))
            panel.loglog(n, np.exp(offset) * n**-predicted, color=dots.get_color(), lw=1)

    e = study.exponent
    assert e.predicted is not None
    draw(of_parts, [p.spc.value for p in points], "SPC", 2 * e.predicted)
    draw(of_parts, [p.bias_squared for p in points], "bias²", None)
    draw(of_parts, [p.noise_variance.value for p in points], "noise variance", None)
    draw(of_parts, [p.spread.value for p in points], "spread", None)
    of_parts.set_title(f"e = {e.fitted or 'not fitted'}, predicted {e.predicted:.3f}")
    for eta, each in study.mean_errors.items():
        label = f"η = {eta:.3g}: h = {each.fitted or 'not fitted'}"
        label += "" if each.predicted is None else f", predicted {each.predicted:.3f}"
        draw(of_norms, [p.mean_errors[eta].value for p in points], label, each.predicted)
    of_norms.set_title(r"$E\,\Vert m - u^\dagger \Vert^2_\eta$; lines are the predicted slopes")
    for panel in (of_parts, of_norms):
        panel.set_xlabel("n" if resolved.all() else "n (hollow points are not resolved)")
        panel.legend(fontsize="small")
    return figure


def _two_panels() -> tuple[Figure, Sequence[Axes]]:
    """Two panels with room for legends. A layout engine would take longer than drawing them."""
    figure, axes = panels(2, height=4.8)
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.27, top=0.93, wspace=0.18)
    return figure, axes


def _with_order(name: str, found: Convergence) -> str:
    return name if found.order is None else f"{name}, order {found.order:.2f}"


def _logarithmic(panel: Axes, label: str, ticks: Sequence[float]) -> None:
    """Give a panel logarithmic axes with plain numbers, since typeset ones are slow to draw."""
    if not panel.dataLim.y1 > 0:
        # Errors that are all zero leave a logarithmic axis without a range.
        panel.set_ylim(0.1, 1)
    panel.set(xscale="log", yscale="log", xlabel=label)
    panel.set_xticks(ticks, [f"{tick:.2g}" if tick < 10 else f"{tick:.0f}" for tick in ticks])
    low, high = panel.get_ylim()
    panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    panel.yaxis.set_major_formatter("{x:g}")
    panel.minorticks_off()


def _legend_below(panel: Axes) -> None:
    panel.legend(fontsize="small", ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.14))
