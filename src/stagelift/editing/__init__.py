"""Edit a function or a model as a graph, with its control flow and comments kept."""

from stagelift.editing.history import Change
from stagelift.editing.nodes import Code, Node, Output
from stagelift.editing.tree import SymbolTree, edit

__all__ = ["Change", "Code", "Node", "Output", "SymbolTree", "edit"]
