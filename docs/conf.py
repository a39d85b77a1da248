"""Sphinx configuration. `make docs` builds the manual into build/docs."""

import re

import gplie

project, release = "gplie", gplie.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_gallery.gen_gallery"]
html_theme, html_title = "furo", "gplie"
html_show_copyright = False

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "code"
autodoc_default_options = {"members": True, "show-inheritance": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
# GPyTorch's and torch's docstrings describe their own classes, in their own markup.
autodoc_inherit_docstrings = False

sphinx_gallery_conf = {
    "examples_dirs": "../tutorials",
    "gallery_dirs": "tutorials",
    "filename_pattern": r"\.py$",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "write_computation_times": False,
    "min_reported_time": float("inf"),
    "show_signature": False,
    "capture_repr": (),
}


def escape_formulas(app, what, name, thing, options, lines):
    """Outside backticks, docstrings write shapes as (*batch, dim) and sizes as |x|, which would be markup."""
    lines[:] = [
        re.sub(r"(`+[^`]*`+)|[*|]", lambda found: found[1] or "\\" + found[0], line) for line in lines
    ]


def setup(app):
    # Before Napoleon, which adds markup of its own.
    app.connect("autodoc-process-docstring", escape_formulas, priority=400)
