"""Matplotlib figures of the studies of refinement and contraction."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from bayes_fem.plot.figures import panels
from bayes_fem.studies import ConstantsStudy, ContractionStudy, GrowthStudy, RefinementStudy
from bayes_fem.studies.orders import NEGLIGIBLE


def refinement(study: RefinementStudy, level: int) -> Figure:
    """Plot the errors of the mean and the trace against h, and mark the mesh number `level`."""
    assert study.trace is not None
    figure, (of_mean, of_trace) = panels(2, height=4.5)
    curves = {"$L^2$": study.l2, "$H^1$": study.h1}
    curves |= {f"$X^{{{eta:g}}}$": each for eta, each in study.scale.items()}
    for panel, named in ((of_mean, curves), (of_trace, {"tr $C$": study.trace.convergence})):
        for name, each in named.items():
            order = "no order seen" if each.order is None else f"order {each.order:.2f}"
            errors = [error or np.nan for error in each.errors]
            bars = [trace.error for trace in study.trace.values] if panel is of_trace else None
            panel.errorbar(study.sizes, errors, bars, fmt="o-", label=f"{name}, {order}")
        panel.axvline(study.sizes[level], color="0.5", linestyle=":", label="the given mesh")
        _label_sizes(panel, study.sizes)
    sd = study.verdict(level).sd
    for panel, limit in ((of_mean, NEGLIGIBLE * sd), (of_trace, 2 * NEGLIGIBLE * sd**2)):
        panel.axhline(limit, color="C0", linestyle="--", label=f"{NEGLIGIBLE:.0%} of the sd")
        panel.set_yscale("log")
        _legend_below(panel)
    of_mean.set_title("error of the posterior mean")
    of_trace.set_title("error of the trace")
    return figure


def well_posedness(
    sizes: Sequence[float], constants: ConstantsStudy, growth: GrowthStudy | None
) -> Figure:
    """Plot the constants of the assumptions against h, and any norms of B⁻¹ against λ.

    `sizes` has the h of each mesh, from coarse to fine.
    """
    figure, axes = panels(1 if growth is None else 2, height=4.5)
    sizes = sizes[: len(constants.levels)]
    for name in constants.levels[0].assumptions:
        values = [level.assumptions[name].value for level in constants.levels]
        grows = name in constants.growing
        style = {"color": "black", "linewidth": 2.5} if grows else {"linewidth": 1, "markersize": 3}
        axes[0].plot(sizes, values, "o-", label=name + ", grows" * grows, **style)  # type: ignore[arg-type]
    _label_sizes(axes[0], sizes)
    axes[0].set(title="constants of Assumptions 3.1", ylim=(0, None))
    _legend_below(axes[0])
    if growth is not None:
        lams = np.array(growth.lams)
        for name, case in growth.cases.items():
            values = [each.value / case.norms[0].value for each in case.norms]
            (dots,) = axes[1].loglog(lams, values, "o", label=name)
            axes[1].loglog(lams, (lams / lams[0]) ** -case.bound, color=dots.get_color(), lw=1)
        axes[1].set(title="growth of $B^{-1}$; lines are the proved rates", xlabel="λ")
        _legend_below(axes[1])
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


def _label_sizes(panel: Axes, sizes: Sequence[float]) -> None:
    panel.set(xscale="log", xlabel="h")
    panel.set_xticks(sizes, [f"{h:.2g}" for h in sizes])
    panel.xaxis.set_minor_formatter(NullFormatter())


def _legend_below(panel: Axes) -> None:
    panel.legend(fontsize="small", ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.15))
