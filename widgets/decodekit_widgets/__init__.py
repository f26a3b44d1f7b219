"""Notebook widgets for decodekit."""

from decodekit_widgets.entry import explore, show
from decodekit_widgets.explorer import Explorer
from decodekit_widgets.export import export_html
from decodekit_widgets.viewer import Viewer

__all__ = ["Explorer", "Viewer", "explore", "export_html", "show"]
