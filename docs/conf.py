"""Sphinx's settings for the manual, which `scripts/manual` builds."""

import sys
from pathlib import Path
from typing import Any

from pygments.lexers.python import PythonLexer
from sphinx.application import Sphinx
from sphinx.highlighting import lexers
from sphinx.util import inspect

import stepring

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project = "stepring"
release = stepring.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "api_links"]

html_theme = "furo"
html_title = f"stepring {release}"
html_static_path = ["_site/style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = False

myst_heading_anchors = 3
default_role = "literal"
# The tests skip a block that is marked `python notest`.
lexers["python notest"] = PythonLexer()

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_mock_imports = [
    *("ding", "easydict", "gymnasium", "h5py", "pettingzoo", "ray", "stable_baselines3"),
    *("tensordict", "tianshou", "torch", "torchrl", "treetensor", "treevalue"),
]
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"


def signature_of_init(
    app: Sphinx, what: str, name: str, value: Any, options: Any, signature: str, result: str
) -> tuple[str, None] | None:
    """The `__new__` of a mocked base class hides the arguments of ours."""
    if what != "class" or signature != "(*args, **kwargs)":
        return None
    method = inspect.signature(value.__init__, bound_method=True)
    return inspect.stringify_signature(method, show_annotation=False), None


def setup(app: Sphinx) -> None:
    """Sphinx calls this before it reads the pages."""
    app.connect("autodoc-process-signature", signature_of_init)
