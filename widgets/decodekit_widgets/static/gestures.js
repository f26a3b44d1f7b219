// What the stock controls do not report: where a gesture starts, keys, focus and uploads.

const SUPPRESS = "data-lm-suppress-shortcuts";
const TEXT_FIELD = 'textarea, input[type="text"]';
const TYPING_PAUSE = 1500; // milliseconds after which more typing is a new step of the history
const UPLOAD_BYTES = 2 ** 22 + 1; // one more than the kernel accepts; more could break the connection

/** @typedef {(message: object, buffers?: ArrayBuffer[]) => void} Send */

/** @type {(event: Event) => string | undefined} */
const controlOf = (event) =>
  /** @type {Element} */ (event.target)
    .closest?.('[class*="dk-c-"]')
    ?.className.match(/dk-c-(\w+)/)?.[1];

/**
 * Tell the kernel where each drag or run of typing starts, so that each is one step to undo.
 * @type {(root: HTMLElement, send: Send) => void}
 */
export function reportGestures(root, send) {
  let lastKey = 0;
  /** @type {(event: Event) => void} */
  const start = (event) => {
    const press = controlOf(event);
    if (press) send({ press });
  };
  for (const name of ["pointerdown", "focusin", "paste", "cut"]) {
    root.addEventListener(name, start, { capture: true });
  }
  /** @type {(event: KeyboardEvent) => void} */
  const onKey = (event) => {
    const field = /** @type {HTMLTextAreaElement} */ (event.target);
    const goesOn = field.matches(TEXT_FIELD)
      ? field.selectionStart === field.selectionEnd && event.timeStamp - lastKey < TYPING_PAUSE
      : event.repeat;
    lastKey = event.timeStamp;
    if (!goesOn) start(event);
  };
  root.addEventListener("keydown", onKey, { capture: true });
}

/** @type {(root: HTMLElement, send: Send) => void} */
export function offerUpload(root, send) {
  root.addEventListener("click", (event) => {
    if (controlOf(event) !== "import_file") return;
    const input = Object.assign(document.createElement("input"), { type: "file" });
    input.onchange = async () => {
      const [file] = input.files ?? [];
      if (file) send({ upload: true }, [await file.slice(0, UPLOAD_BYTES).arrayBuffer()]);
    };
    input.click();
  });
}

/**
 * JupyterLab would take Enter, the arrows and plain letters. Saving and running stay its own.
 * @type {(root: HTMLElement, onSave: () => void, signal: AbortSignal) => void}
 */
export function shareKeys(root, onSave, signal) {
  /** @type {(event: KeyboardEvent) => void} */
  const onKey = (event) => {
    const target = /** @type {HTMLElement} */ (event.target);
    if (!root.contains(target)) return;
    const command = event.ctrlKey || event.metaKey ? event.key.toLowerCase() : "";
    const leaves = event.key === "Escape" || (event.key === "Enter" && event.shiftKey);
    // On the target itself, because the notebook's shortcuts match whatever has the focus.
    target.toggleAttribute(SUPPRESS, !(command || leaves));
    if (command === "s") onSave();
    const isField = target.matches(TEXT_FIELD);
    if (isField && (command === "s" || event.key === "Escape")) {
      // ipywidgets keeps a text box's keys to itself, and some boxes wait for Enter.
      target.dispatchEvent(new Event("change", { bubbles: true }));
      root.dispatchEvent(new KeyboardEvent("keydown", event));
    } else if (!isField && (command === "z" || command === "y")) {
      const name = command === "y" || event.shiftKey ? "redo" : "undo";
      /** @type {HTMLElement | null} */ (root.querySelector(`.dk-c-${name}`))?.click();
    } else return;
    event.preventDefault();
    event.stopPropagation();
  };
  window.addEventListener("keydown", onKey, { signal, capture: true });
}

/**
 * A button that is used up or disabled drops the focus, and the next key would go to the notebook.
 * @type {(root: HTMLElement, signal: AbortSignal) => () => void} the check, for after each change
 */
export function holdFocus(root, signal) {
  /** @type {Element | null} */
  let last = null;
  /** @type {(event: Event) => void} */
  const note = (event) => {
    last = /** @type {Element} */ (event.target);
    if (!root.contains(last)) last = null;
  };
  for (const name of ["focusin", "pointerdown"]) {
    document.addEventListener(name, note, { signal, capture: true });
  }
  return () => {
    if (last && (!last.isConnected || last.matches(":disabled"))) focusViews(root);
  };
}

/**
 * After these buttons, what a person types next is the last message.
 * @type {(root: HTMLElement) => void}
 */
export function focusNewTurns(root) {
  root.addEventListener("click", (event) => {
    if (/^(keep_reply|add_turn)$/.test(controlOf(event) ?? "")) {
      /** @type {HTMLElement | null} */ (root.querySelector(".dk-c-prompt textarea"))?.focus();
    } else if (controlOf(event) === "paste") {
      // The box is shown here at once, so that a paste need not wait for the kernel.
      /** @type {HTMLElement | null} */
      const area = root.querySelector(".dk-c-pasted textarea");
      const box = area?.closest(".dk-turn");
      if (box?.classList.contains("dk-hidden")) {
        box.classList.remove("dk-hidden");
        area?.focus();
      }
    }
  });
}

/**
 * ipywidgets can report Enter before the last letters, so the words are sent from here.
 * @type {(root: HTMLElement, send: Send) => void}
 */
export function forkOnEnter(root, send) {
  const entered = (/** @type {KeyboardEvent} */ event) => {
    const box = /** @type {HTMLInputElement} */ (event.target);
    const isEnter = event.key === "Enter" && !event.isComposing && !event.shiftKey;
    if (!isEnter || controlOf(event) !== "fork_words" || !box.value) return;
    send({ act: `words:${box.value}` });
    box.select();
  };
  root.addEventListener("keydown", entered, { capture: true });
}

/**
 * Give the arrow keys to the first view that takes them.
 * @type {(root: Element) => void}
 */
export function focusViews(root) {
  const view = root.querySelector('[data-keys], [data-tiles] [tabindex="0"]') ?? root;
  /** @type {HTMLElement} */ (view).focus({ preventScroll: true });
}
