"""Share: save what is on show as one page, with sliders that need no kernel."""

from contextlib import closing
from pathlib import Path
from time import monotonic

import ipywidgets as w

from decodekit.checks.wording import plural
from decodekit_widgets.controls.files import FileGroup
from decodekit_widgets.lesson.page import Lesson
from decodekit_widgets.panel import Board, hint, row
from decodekit_widgets.session.session import Session
from decodekit_widgets.session.sharing import scene_to_share, typed_sliders, usual_sliders
from decodekit_widgets.session.shown import explain
from decodekit_widgets.session.worker import Job, Worker

_ENOUGH_TO_TELL = 0.2  # of the positions, before the time that is left is estimated


class Share(FileGroup):
    """It has a worker of its own, so that the explorer can be used while the page is made."""

    def __init__(self, session: Session, board: Board) -> None:
        super().__init__(session, board, "shared", "share_file", "lesson.html")
        self.worker = Worker(session.worker.threads)
        self._lesson: Lesson | None = None  # the one that is being written
        tip = "Save this as one HTML file, whose sliders work with no Python, model or network."
        self._button = self.button("share", "Share", tip, self._press)
        about = hint("The settings that get a slider, such as top_k or seed, with commas between.")
        sliders = w.Text(description="with sliders", placeholder="none", **about)
        self._sliders = self.add("share_sliders", sliders, lambda _: None)
        self.box = row(self._button, self.name_box, sliders, self.report, classes="dk-share")

    def draw(self) -> None:
        """The sliders follow what is on show, until somebody types others."""
        if self.session.shown.scene and not self.session.shown.status.busy:
            self.suggest("share_sliders", ", ".join(usual_sliders(self.session)))

    def cancel(self) -> None:
        self._lesson, self._button.description = None, "Share"
        self.worker.submit(None)

    def _press(self) -> None:
        if self._lesson:
            self.cancel()
            return self.say("Stopped. Nothing was written.")
        try:
            name, scene = self.file_name(), scene_to_share(self.session)
            name += "" if name.lower().endswith((".html", ".htm")) else ".html"
            sliders = typed_sliders(self._sliders.value)
            lesson = Lesson(scene, self.session.shown.focus, sliders)
            if not self.may_write(name, (self.session.state, sliders), "it"):
                return None
        except Exception as error:  # a user's stage may refuse a number in any way
            return self.say(explain(error), is_error=True)
        self._lesson, self._button.description = lesson, "Stop sharing"
        return self.worker.submit(self._write(lesson, name))

    def _write(self, lesson: Lesson, name: str) -> Job:
        reported, started = None, monotonic()
        try:
            with closing(lesson.write(name)) as work:
                for done in work:
                    with self.session.lock:
                        if done != reported and self._lesson is lesson:
                            reported, share = done, done / lesson.total
                            news = f"{done} of {plural(lesson.total, 'position')}"
                            if share > _ENOUGH_TO_TELL:
                                left = (monotonic() - started) * (1 / share - 1)
                                news += f", about {left:.0f} s left"
                            self.say(news, progress=share)
                    yield None
            size = Path(name).expanduser().stat().st_size / 1e6
            message = f"Wrote {name} ({size:.1f} MB). Open it in any browser."
            outcome = " ".join([message, *lesson.warnings]), False
        except Exception as error:
            outcome = explain(error), True
        with self.session.lock:
            if self._lesson is lesson:
                self._lesson, self._button.description, self._asked = None, "Share", ()
                self.say(*outcome)
