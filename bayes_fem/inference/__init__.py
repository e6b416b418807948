"""Models and their posteriors, written once for any discretisation."""
