"""Sphinx's settings for the manual."""

from fastmc import __version__

project, release = "fastmc", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
default_role, autodoc_typehints, autodoc_member_order = "code", "none", "bysource"
napoleon_use_ivar = True
html_theme, html_show_copyright = "furo", False
