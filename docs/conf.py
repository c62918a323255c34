"""The settings of the site. `make docs` builds it from the root of the repository."""

import functools
import inspect
from pathlib import Path
from xml.etree import ElementTree

import ziamath
from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.environment import BuildEnvironment
from sphinx.util.inspect import TypeAliasForwardRef
from sphinx.writers.html5 import HTML5Translator

import optax_ema
from optax_ema.nnx import EMA

project = "optax_ema"
author = ""
release = optax_ema.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]

# Building from the root lets one relative link work both in the repository and on the site.
include_patterns = ["*.md", "docs/**", "notebooks/*.ipynb", "benchmarks/README.md"]
exclude_patterns = [".*", "**/.*", "README.md", "docs/templates", "site"]

myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4
nb_execution_mode = "off"  # The site shows the stored outputs, which `make notebooks` renews.
nb_merge_streams = True

# In a docstring, a name in backticks links to its page if it has one.
default_role = "py:obj"
templates_path = [str(Path(__file__).parent / "templates")]
napoleon_use_ivar = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
autodoc_preserve_defaults = True
python_use_unqualified_type_names = True

# api.md describes these aliases. A module needs `from __future__ import annotations` to show them.
ALIASES = ["Count", "DType", "Mask", "Name", "OptState", "Params", "PyTree", "Scalar", "Schedule"]
ALIASES += ["Convert", "StateDict"]
autodoc_type_aliases = {name: f"optax_ema.{name}" for name in ALIASES} | {
    "_Model": "flax.nnx.Module",
    "_OptState": "optax_ema.OptState",
    "_Variables": "optax_ema.PyTree",
}
# Within a union, Sphinx 9.0 would print an alias as `TypeAliasForwardRef('optax_ema.Scalar')`.
TypeAliasForwardRef.__repr__ = lambda alias: alias.name
# Flax's metaclass would hide this signature behind `*args, **kwargs`.
EMA.__signature__ = inspect.signature(functools.partial(EMA.__init__, None))

html_title = f"optax_ema {release}"
html_theme = "sphinx_book_theme"
html_theme_options = {"use_download_button": False, "navbar_persistent": []}
html_static_path = ["static"]
html_css_files = ["site.css"]
html_math_renderer = "svg"
html_copy_source = False
html_show_copyright = False

ziamath.config.svg2 = False  # Otherwise the formulas of one page share the ids of their glyphs.


def write_formula(translator: HTML5Translator, node: nodes.math | nodes.math_block) -> None:
    """Typesets a formula as an inline SVG, so that the site needs no script or font for it."""
    is_inline = isinstance(node, nodes.math)
    formula = ziamath.Latex(node.astext(), size=18, inline=is_inline, color="currentColor")
    svg = formula.svgxml()
    svg.set("class", "formula" if is_inline else "formula block")
    svg.set("style", f"vertical-align: {formula.getyofst():.1f}px")
    svg.set("role", "img")
    svg.set("aria-label", node.astext())
    translator.body.append(ElementTree.tostring(svg, encoding="unicode"))
    raise nodes.SkipNode


def link_from_the_package(
    app: Sphinx, env: BuildEnvironment, node: pending_xref, text: nodes.Element
) -> nodes.Element | None:
    """Links `ema_params` in the docstrings of `optax_ema.nnx`, where Sphinx would not find it."""
    if node["refdomain"] != "py":
        return None
    target = f"optax_ema.{node['reftarget']}"
    python = env.domains.python_domain
    return python.resolve_xref(env, node["refdoc"], app.builder, "obj", target, node, text)


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("svg", (write_formula, None), (write_formula, None))
    app.connect("missing-reference", link_from_the_package)
