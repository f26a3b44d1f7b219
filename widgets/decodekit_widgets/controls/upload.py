"""A button that sends a file to the kernel."""

from typing import Any

import anywidget
import traitlets

from decodekit_widgets.views.page import asset


class Upload(anywidget.AnyWidget):
    """`value` holds the file as ipywidgets 8 would, and stays in the kernel.

    The stock FileUpload sends files one way in ipywidgets 7 and another in 8, and Colab pairs a
    kernel of the first with a page of the second.
    """

    _esm = str(asset("upload.js"))
    description = traitlets.Unicode("Upload").tag(sync=True)  # a view with a tooltip needs one
    tooltip = traitlets.Unicode().tag(sync=True)
    value = traitlets.Tuple()

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.on_msg(self._receive)

    def _receive(self, _: Any, message: dict[str, str], buffers: list[memoryview]) -> None:
        self.value = ({"name": message["name"], "content": buffers[0]},)
