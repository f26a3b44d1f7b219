// What a viewer needs of the notebook around it. The parts that only JupyterLab has are optional.

const SUPPRESS = "data-lm-suppress-shortcuts";

/**
 * JupyterLab would take Enter, the arrows and plain letters. Saving and running stay its own.
 * @type {(root: Element, event: KeyboardEvent) => void}
 */
function shareKeys(root, event) {
  const command =
    event.ctrlKey ||
    event.metaKey ||
    event.key === "Escape" ||
    (event.key === "Enter" && event.shiftKey);
  root.toggleAttribute(SUPPRESS, !command);
}

/**
 * A reloaded page has forgotten which output a display id names, and would save a stale snapshot.
 * @type {(notebook: any, tag: string, content: any) => void}
 */
function renewSnapshot(notebook, tag, { data, metadata }) {
  for (const { outputs } of notebook?.cells ?? []) {
    for (let i = 0; i < (outputs?.length ?? 0); i++) {
      const output = outputs.get(i);
      if (output.metadata.decodekit === tag && output.data["text/html"] !== data["text/html"]) {
        outputs.set(i, { output_type: "display_data", data, metadata });
      }
    }
  }
}

/** @type {(context: { model: any, el: HTMLElement }) => () => void} */
function render({ model, el }) {
  const { kernel, context } = model.widget_manager;
  const tag = model.get("tag");
  const listening = new AbortController();
  el.hidden = true;

  /** @type {(event: KeyboardEvent) => void} */
  const onKey = (event) => {
    const root = el.closest(".dk");
    if (root) shareKeys(root, event);
  };
  window.addEventListener("keydown", onKey, { signal: listening.signal, capture: true });

  // ipywidgets notices a restart, but neither a crash nor a shutdown.
  const onStatus = () => {
    if (kernel.isDisposed || /dead|restarting/.test(kernel.status)) {
      el.closest(".dk")?.classList.add("dk-dead");
    }
  };
  /** @type {(sender: unknown, message: any) => void} */
  const onMessage = (_, { header, content }) => {
    if (header.msg_type === "update_display_data" && content.metadata.decodekit === tag) {
      renewSnapshot(context?.model, tag, content);
    }
  };
  const signals = [
    [kernel?.statusChanged, onStatus],
    [kernel?.disposed, onStatus],
    [kernel?.iopubMessage, onMessage],
  ];
  for (const [signal, slot] of signals) signal?.connect(slot);
  model.send({ mounted: true });
  return () => {
    listening.abort();
    for (const [signal, slot] of signals) signal?.disconnect(slot);
  };
}

export default { render };
