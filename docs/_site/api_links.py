"""Links inline code such as `sr.create` or `buffer.sampler()` to its entry in the reference.

So the pages and docstrings need no markup of Sphinx's, and read as well in a repository or in
`help()`. A name that looks like ours but has no entry is a warning, as a dead link is.
"""

from __future__ import annotations

import re
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.nodes import make_refnode

NAME = re.compile(r"([A-Za-z_][\w.]*)(\(.*\))?", re.DOTALL)
#: The class or module for which each variable stands in the manual.
OWNERS = {
    "sr": "stepring",
    "buffer": "stepring.Buffer",
    "sampler": "stepring.Sampler",
    "writer": "stepring.Writer",
    "snapshotter": "stepring.Snapshotter",
    "batch": "stepring.Batch",
}
MODULES = ["stepring", "stepring.gymnasium", "stepring.pettingzoo"]


def candidates(name: str) -> list[str]:
    """The full names that `name` may stand for."""
    first, dot, rest = name.partition(".")
    if dot and first in OWNERS:
        return [f"{OWNERS[first]}.{rest}"]
    # A bare `load` or `remove` may be any class's method.
    return [name, *(f"{module}.{name}" for module in MODULES)] if dot or name[0].isupper() else []


def link_names(app: Sphinx, tree: nodes.document, page: str) -> None:
    """Wrap each piece of inline code that names an entry in a link to it."""
    entries = app.env.domaindata["py"]["objects"]
    for code in list(tree.findall(nodes.literal)):
        is_linked = isinstance(code.parent, nodes.reference | nodes.title | addnodes.desc_signature)
        if is_linked or not (match := NAME.fullmatch(code.astext())):
            continue
        if entry := next((entries[it] for it in candidates(match[1]) if it in entries), None):
            link = make_refnode(app.builder, page, entry.docname, entry.node_id, code.deepcopy())
            code.replace_self(link)
        elif re.match(r"(sr|Buffer|Sampler|Schema|Writer)\.", match[1]):
            logging.getLogger(__name__).warning("no entry for %s", match[1], location=code)


def setup(app: Sphinx) -> dict[str, Any]:
    """Sphinx calls this to load the extension."""
    app.connect("doctree-resolved", link_names)
    return {"parallel_read_safe": True}
