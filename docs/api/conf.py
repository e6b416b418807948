"""Sphinx's settings for the API reference.

./run sphinx-build -W docs/api docs/api/build
"""

import re

from sphinx.application import Sphinx

project = "bayes_fem"
html_title = "The API of bayes_fem"
html_show_copyright = False
html_copy_source = False
extensions = ["sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["templates"]
exclude_patterns = ["build", "templates"]

# The docstrings put code in single backquotes, and list attributes as they list arguments.
default_role = "code"
napoleon_use_ivar = True
napoleon_attr_annotations = False

add_module_names = False
autoclass_content = "both"
autodoc_member_order = "groupwise"
autodoc_preserve_defaults = True
autosummary_ignore_module_all = False
autosummary_imported_members = True
maximum_signature_line_length = 80
python_use_unqualified_type_names = True
toc_object_entries = False
# Sphinx would take the built-in type `range` for one of the attributes of that name.
suppress_warnings = ["ref.python"]

# The page of a contract shows all that a subclass may use. Other pages leave out the members that
# serve only the solvers.
autosummary_context = {
    "contracts": ["ForwardModel", "StatelessModel", "Likelihood", "Observation", "Prior", "Solver"],
    "plumbing": """
        action added assemble averaged bound carried check checked coupling_to covariance_action
        covariance_function covariance_of_duals covariance_root covariance_root_of_duals
        correlation_root current draw_errors drop_assembler entries_of_u equations errors excess
        factors first_guess following frozen gathered gaussian_at gaussian_for_outliers hierarchy
        indices_of inverse is_field is_identity lift linear_problem linearise linearised listed
        log_determinant made_on marginal mass_powers matrices mixture needs_precision nodal
        note_spacing off_boundary on_dirichlet_boundary open_ends owned_values precision_action
        precision_root precision_to_duals pull_back refresh require_finite_trace require_possible
        require_possible_values residual row_sums simulated sparse_factors state_at_zero
        state_equation states support symbol through tiling variances views with_options
        with_own_sd with_owned_values with_parts with_zeros in_brief summarised
    """,
}


def adapt_docstring(_app: Sphinx, kind: str, _name, _object, _options, lines: list[str]) -> None:
    """Keep Sphinx from misreading three habits of the docstrings."""
    # It needs an escaped space in a plural such as `Estimate`s.
    lines[:] = [re.sub(r"(`\w+`)s\b", r"\1\\ s", line) for line in lines]
    # Napoleon takes whatever precedes a colon in the summary of a property for its type.
    if kind == "property" and lines:
        lines[0] = lines[0].replace(": ", " – ")
    # Napoleon takes several attributes with one description for a type and a name.
    if "Attributes:" in lines:
        for index in range(lines.index("Attributes:"), len(lines)):
            if names := re.match(r" {4}\w+(, \w+)+:", lines[index]):
                lines[index] = names[0].replace(", ", "/") + lines[index][names.end() :]


def setup(app: Sphinx) -> None:
    """Run `adapt_docstring` before napoleon, whose priority is 500."""
    app.connect("autodoc-process-docstring", adapt_docstring, priority=400)
