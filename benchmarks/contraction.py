"""A contraction study of Example 1 with 8 noise levels, against one mean on its mesh."""

from functools import partial

import bayes_fem as bf
from bayes_fem.studies import ContractionStudy, contraction_study
from benchmarks.cases import Case, Grid, heading, report, timed

GAMMA = 1.5


def main() -> None:
    heading("Contraction study", "Mesh", "Mean (s)", "Study (s)", "Ratio", "Fitted e", "Predicted")
    for unknowns in (17_000, 66_000):
        case = Case(Grid(2, unknowns), lam=1e-12)
        mean = case.best_posterior(case.data()).seconds
        seconds, study = timed(partial(_study, case, case.grid.space()))
        exponent = study.exponent
        report(case.grid, mean, seconds, seconds / mean, exponent.fitted, exponent.predicted)


def _study(case: Case, space: bf.Space) -> ContractionStudy:
    return contraction_study(case.problem(space), GAMMA, n=8)


if __name__ == "__main__":
    main()
