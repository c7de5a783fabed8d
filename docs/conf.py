"""The site builds offline, so it links to no other project's inventory."""

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml
from sphinx_gallery.sorting import ExplicitOrder

import memorable

project = "memorable"
release = memorable.__version__
copyright = "2026, the memorable developers"

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build", "_templates"]
templates_path = ["_templates"]
autodoc_typehints = "none"
numpydoc_show_class_members = False
default_role = "literal"
smartquotes = False  # parameter types quote Python strings
toc_object_entries_show_parents = "hide"

sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "ignore_pattern": r"benchmarks/",
    "subsection_order": [
        f"../examples/{name}" for name in ("labels", "explain", "keep", "retrain", "deep")
    ],
    "nested_sections": False,
    "within_subsection_order": ExplicitOrder(
        ["plot_quickstart.py", "plot_three_scores.py", "plot_wrong_labels.py", "*"]
    ),
    "remove_config_comments": True,
    "backreferences_dir": "generated/backreferences",
    "doc_module": ("memorable",),
    "reference_url": {"memorable": None},
    "download_all_examples": False,
    "write_computation_times": False,
}

html_theme = "pydata_sphinx_theme"
html_title = "memorable"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_sourcelink = False
html_theme_options = {"navigation_with_keys": False, "header_links_before_dropdown": 6}
html_math_renderer = "mathml"


def _write_mathml(translator, node):
    translator.body.append(tex2mathml(node.astext(), as_block=isinstance(node, nodes.math_block)))
    raise nodes.SkipNode


def _as_plain_text(app, env, node, content):
    """Inherited ``score`` docstrings point to sections of scikit-learn's own guide."""
    return content if node["reftarget"] in ("accuracy_score", "r2_score") else None


def setup(app):
    """Write formulas as MathML, which browsers draw without fetching a script."""
    app.connect("missing-reference", _as_plain_text)
    app.add_html_math_renderer("mathml", (_write_mathml, None), (_write_mathml, None))
