"""A real JupyterLab on loopback, and a page that drives it."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
PROGRAMS = Path(sys.executable).parent
PATIENCE = 120_000  # milliseconds; a cold kernel imports torch and loads a model

expect.set_options(timeout=PATIENCE)

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"adaptive-theme": True},
    "notebook-extension/tracker": {"windowingMode": "none"},
}
_OPTIONS = [
    "--ip=127.0.0.1",
    "--allow-root",
    "--LabApp.extension_manager=readonly",  # the default one would call PyPI
    "--LabApp.expose_app_in_browser=True",
    "--JupyterNotebookApp.expose_app_in_browser=True",
]
_KERNEL_IS_READY = """
    window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === "idle"
        && jupyterapp.shell.currentWidget.sessionContext.isReady
"""
_EXECUTE = """async (code) => {
    const run = jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code});
    let printed = "";
    run.onIOPub = ({content}) => { printed += content.text ?? ""; };
    const {content} = await run.done;
    if (content.status !== "ok") throw new Error(content.evalue);
    return printed;
}"""


def find_chromium():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_chromium(), ignore_default_args=["--hide-scrollbars"]
        )
        yield browser
        browser.close()


@contextmanager
def serve(folder, programs=PROGRAMS, examples=True):
    """Start JupyterLab with its own settings, as `decodekit-lab` does, and yield its address."""
    home, root = folder / "jupyter", folder / "notebooks"
    if examples:  # the checkout's own, which may be newer than those installed
        shutil.copytree(NOTEBOOKS, root)
    for name, values in _SETTINGS.items():
        path = home / "lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    places = dict.fromkeys(["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], home)
    with socket.create_server(("127.0.0.1", 0)) as probe:  # an older server would report port 0
        port = probe.getsockname()[1]
    command = [programs / "decodekit-lab", root, "--no-browser", f"--port={port}"]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            [*command, *_OPTIONS],
            env=os.environ | places | {"JUPYTER_TOKEN": secrets.token_hex(16)},
            stdout=log,
            stderr=log,
        )
    try:
        while not (info := "".join(path.read_text() for path in home.glob("jpserver-*.json"))):
            assert server.poll() is None, (folder / "server.log").read_text()
            time.sleep(0.2)
        yield json.loads(info)
    finally:
        server.terminate()
        try:
            server.wait(PATIENCE / 1000)
        finally:
            server.kill()


class Notebook:
    """One notebook, open in a page. With `cells`, a new one is made from that source."""

    ready = _KERNEL_IS_READY

    def __init__(self, browser, server, name, cells=None, copy_as=None, width=1400, **options):
        self.path = path = Path(server["root_dir"]) / (copy_as or name)
        if copy_as:
            shutil.copy(NOTEBOOKS / name, path)
        if cells:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            code = [nbformat.v4.new_code_cell(source) for source in cells]
            nbformat.write(nbformat.v4.new_notebook(cells=code, metadata=kernel), path)
        options.setdefault("permissions", ["clipboard-read", "clipboard-write"])
        self.page = browser.new_page(viewport={"width": width, "height": 2200}, **options)
        self.page.set_default_timeout(PATIENCE)
        self.problems = []
        self.page.on("request", lambda r: self._watch(r.url, server["url"]))
        app = server.get("app", f"lab/workspaces/{secrets.token_hex(4)}/tree")
        self.page.goto(f"{server['url']}{app}/{path.name}?token={server['token']}")
        self.page.wait_for_function(self.ready)
        self.view = self.page.locator(".dk.widget-vbox").first

    def _watch(self, url, own):
        if not url.startswith((own, "blob:", "data:")):
            self.problems.append(url)

    def run_all(self):
        self.page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => 0)")
        self.settled()
        return self

    def save(self):
        self.page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => 0)")

    def reload(self):
        self.page.reload()
        self.page.wait_for_function(self.ready)

    def saved(self):
        """The outputs of the first code cell, as the file holds them."""
        cells = nbformat.read(self.path, 4).cells
        return next(cell.outputs for cell in cells if cell.cell_type == "code")

    def execute(self, code):
        """Run code in the notebook's kernel, and return what it printed."""
        return self.page.evaluate(_EXECUTE, code)

    def settled(self):
        expect(self.view.locator("[data-state=done]")).to_be_visible()

    def control(self, name):
        return self.view.locator(f".dk-c-{name}")

    def tab(self, name):
        self.control("tab").get_by_role("button", name=name).click()

    def slide(self, name, fraction):
        """Drag a slider's handle to a fraction of its track."""
        handle = self.control(name).locator(".noUi-handle, .ui-slider-handle")  # ipywidgets 8, 7
        handle.hover()
        track = self.control(name).locator(".noUi-base, .ui-slider").bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=3)
        self.page.mouse.up()

    def box(self, name):
        """Where a slider's number is shown and typed."""
        return self.control(f"{name}_text").locator("input")

    def type_value(self, name, value):
        self.box(name).fill(str(value))
        self.box(name).press("Enter")

    def upload(self, name, content):
        with self.page.expect_file_chooser() as chooser:
            self.view.get_by_role("button", name="Upload").click()
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})
