"""Pictures of fields. Matplotlib is imported only when one is drawn, and only on rank 0."""

from bayes_fem.plot.fields import plot_fields

__all__ = ["plot_fields"]
