// The one script of a viewer. It fills each panel with its board's HTML, and keeps it current.

import {
  focusNewTurns,
  focusViews,
  forkOnEnter,
  holdFocus,
  offerUpload,
  reportGestures,
  shareKeys,
} from "./gestures.js";
import { keepInNotebook } from "./notebook.js";
import { mount } from "./panel.js";

/**
 * ipywidgets draws the other parts of a viewer in its own time, and says nothing when it is done.
 * @type {(find: () => Element | null, signal: AbortSignal) => Promise<HTMLElement>}
 */
const appearing = (find, signal) =>
  new Promise((resolve) => {
    const look = () => {
      const found = find();
      if (found) resolve(/** @type {HTMLElement} */ (found));
      else if (!signal.aborted) setTimeout(look, 20);
    };
    look();
  });

/**
 * @param {HTMLElement} box
 * @param {any} board
 * @param {string} part the board's trait that holds the HTML
 * @param {() => void} onPainted
 * @param {AbortSignal} signal
 */
async function fillPanel(box, board, part, onPainted, signal) {
  box.classList.add("dk-mounted", "mathjax_ignore");
  const view = mount(box, {
    pick: (key) => board.send({ pick: key }),
    act: (action) => board.send({ act: action }),
  });
  // Replacing what is under a pressed pointer would lose the click, so painting waits.
  let [pressed, shown, selected] = [false, "", ""];
  const update = async () => {
    if (!pressed && shown !== board.get(part)) {
      shown = board.get(part);
      await view.paint(shown);
      onPainted();
    }
    const key = board.get("selected") ?? "";
    if (key === selected) return;
    const moved = key.split(":")[0] !== selected.split(":")[0];
    selected = key;
    view.select(key, moved && !box.querySelector("[data-streaming]"));
  };
  const release = () =>
    setTimeout(() => {
      pressed = false;
      update();
    });
  box.addEventListener("pointerdown", () => {
    pressed = true;
  });
  for (const name of ["pointerup", "pointercancel", "pointermove"]) {
    const lifted = (/** @type {Event} */ event) =>
      pressed && !(/** @type {PointerEvent} */ (event).buttons) && release();
    window.addEventListener(name, lifted, { signal, capture: true });
  }
  board.on("change", update);
  signal.addEventListener("abort", () => board.off("change", update));
  await update();
}

/**
 * Scroll the column of controls to one that was changed from elsewhere. The notebook stays put.
 * @type {(root: HTMLElement, names: string) => void}
 */
function revealControl(root, names) {
  const side = root.querySelector(".dk-side");
  const control = side?.querySelector(`.dk-c-${names.split(" ")[0]}`);
  if (!side || !control) return;
  const [inner, outer] = [control.getBoundingClientRect(), side.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    side.scrollTop += inner.top - outer.top - outer.height / 2;
  }
}

/**
 * A slider counts its notches, which would mean nothing when read aloud.
 * @type {(event: Event) => void}
 */
function nameSliderValue(event) {
  const handle = /** @type {Element} */ (event.target);
  if (handle.getAttribute("role") !== "slider") return;
  const name = () => {
    const value = handle.closest(".dk-slider")?.querySelector("input")?.value;
    handle.setAttribute("aria-valuetext", value ?? "");
  };
  name();
  setTimeout(name, 200); // the kernel writes the number
}

/** @type {(host: any, el: HTMLElement, signal: AbortSignal) => Promise<void>} */
async function start(host, el, signal) {
  /** @type {(reference: string) => Promise<any>} */
  const modelOf = (reference) => host.widget_manager.get_model(reference.replace("IPY_MODEL_", ""));
  const [root, views] = await Promise.all([
    appearing(() => el.closest(".dk"), signal),
    modelOf(host.get("board")),
  ]);
  /** @type {import("./gestures.js").Send} */
  const send = (message, buffers) => views.send(message, undefined, buffers);
  const notebook = keepInNotebook(host, views, () => root.classList.add("dk-dead"), signal);
  const refocus = holdFocus(root, signal);
  root.tabIndex = -1; // a click on any part of it keeps the keys here
  shareKeys(root, notebook.expectSave, signal);
  reportGestures(root, send);
  offerUpload(root, send);
  focusNewTurns(root);
  forkOnEnter(root, send);
  for (const name of ["focusin", "keyup"]) root.addEventListener(name, nameSliderValue);
  root.addEventListener("click", (event) => {
    if (
      /** @type {Element} */ (event.target).closest("[data-jump], [data-pick]:not([data-keys] *)")
    ) {
      focusViews(root);
    }
  });
  send({ mounted: true });
  for (const [part, reference] of Object.entries(host.get("panels"))) {
    const box = appearing(() => root.querySelector(`.dk-part-${part}`), signal);
    const board = await modelOf(reference);
    box.then((found) => fillPanel(found, board, part, refocus, signal));
    if (part === "legend") {
      const reveal = () => setTimeout(() => revealControl(root, board.get("marked")), 50);
      board.on("change:marked", reveal);
      signal.addEventListener("abort", () => board.off("change:marked", reveal));
    }
  }
}

/** @type {(context: { model: any, el: HTMLElement }) => () => void} */
function render({ model, el }) {
  const listening = new AbortController();
  el.hidden = true;
  start(model, el, listening.signal);
  return () => listening.abort();
}

export default { render };
