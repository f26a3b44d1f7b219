"""The static copy that a saved notebook keeps, held in step with what is on show."""

from collections.abc import Callable
from threading import Timer

from IPython.display import display, update_display

from decodekit_widgets.session.cores import one_core
from decodekit_widgets.session.shown import Shown
from decodekit_widgets.views.page import snapshot

_DELAY = 0.2  # seconds; a drag then costs one copy and not one for each notch


class Snapshots:
    def __init__(self, shown: Shown, tag: str, threads: bool, call: Callable[[], str]) -> None:
        """`call` gives the code that opens the same page again, if there is any."""
        self._shown, self._tag, self._threads, self._call = shown, tag, threads, call
        self._timer: Timer | None = None
        self._sent: dict[str, str] | None = None  # None until there is an output to update

    def display(self, updating: bool) -> None:
        with self._shown.lock:
            bundle, metadata = self._bundle(), {"decodekit": self._tag}
            display(bundle, raw=True, metadata=metadata, display_id=self._tag)
            if updating:
                self._sent = bundle

    def renew_soon(self, lost: bool = False) -> None:
        """`lost` says that the page may hold an older copy, as it does after a reload."""
        with self._shown.lock:
            if self._sent is None:
                return
            self._sent = {} if lost else self._sent
            self._cancel()
            if self._shown.status.busy:
                return  # the end of the run asks again
            if self._threads:
                self._timer = Timer(_DELAY, self.renew)
                self._timer.daemon = True
                self._timer.start()
            else:
                self.renew()

    def renew(self) -> None:
        with self._shown.lock, one_core():
            if self._sent is not None and (bundle := self._bundle()) != self._sent:
                self._sent, metadata = bundle, {"decodekit": self._tag}
                update_display(bundle, raw=True, metadata=metadata, display_id=self._tag)

    def close(self) -> None:
        self._cancel()
        self.renew()
        self._sent = None

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _bundle(self) -> dict[str, str]:
        scene, focus, status = self._shown.scene, self._shown.focus, self._shown.status
        text = repr(scene.trace) if scene else status.error or "No result yet."
        html = snapshot(scene, focus, self._tag, status, self._call())
        return {"text/html": str(html), "text/plain": text}
