// What a viewer needs of the notebook around it. The parts that only JupyterLab has are optional.

const METADATA = "decodekit";
const WRITE_DELAY = 250; // milliseconds; a drag then writes once, and not for each notch
const RESAVE_WITHIN = 3000; // milliseconds after Ctrl+S in which a late change is saved too

/**
 * A reloaded page has forgotten which output a display id names, and would save a stale snapshot.
 * @type {(cells: any[], tag: string, content: any) => void}
 */
function renewSnapshot(cells, tag, { data, metadata }) {
  for (const { outputs } of cells) {
    for (let i = 0; i < (outputs?.length ?? 0); i++) {
      const output = outputs.get(i);
      if (output.metadata[METADATA] === tag && output.data["text/html"] !== data["text/html"]) {
        outputs.set(i, { output_type: "display_data", data, metadata });
      }
    }
  }
}

/**
 * Put entries into a cell's metadata, beside those of its other explorers. Null takes one out.
 * @type {(cell: any, entries: object) => boolean} whether that changed anything
 */
function writeWork(cell, entries) {
  const old = cell.getMetadata(METADATA) ?? {};
  const kept = Object.entries({ ...old, ...entries }).filter(([, entry]) => entry !== null);
  const work = Object.fromEntries(kept);
  if (JSON.stringify(work) === JSON.stringify(old)) return false;
  if (kept.length) cell.setMetadata(METADATA, work);
  else cell.deleteMetadata(METADATA);
  return true;
}

/**
 * Keeps the notebook's copy of a viewer up to date: its snapshot, and its state.
 * @param {any} host the host's model
 * @param {any} board the model of the views
 * @param {() => void} onDeath called when the kernel is gone
 * @param {AbortSignal} signal
 */
export function keepInNotebook(host, board, onDeath, signal) {
  const { kernel, context } = host.widget_manager;
  const cells = () => [...(context?.model?.cells ?? [])];
  let [timer, resaveUntil, isSaving, isBehind] = [0, 0, false, false];

  // Ctrl+S can come before the kernel has answered the last gesture, or while it is generating.
  const changed = () => {
    isBehind = Date.now() < resaveUntil;
    if (isBehind && !isSaving) context.save();
  };
  const waitForRun = () => {
    if (Date.now() >= resaveUntil) return;
    const isRunning = board.get("status").includes('data-state="running"');
    resaveUntil = isRunning ? Number.POSITIVE_INFINITY : Date.now() + RESAVE_WITHIN;
  };
  const write = () => {
    clearTimeout(timer);
    const cell = cells().find(({ id }) => id === host.get("cell"));
    const entries = board.get("saved_work");
    if (cell && entries && writeWork(cell, JSON.parse(entries))) changed();
  };
  const writeSoon = () => {
    clearTimeout(timer);
    timer = setTimeout(write, WRITE_DELAY);
  };
  /** @type {(sender: unknown, state: string) => void} */
  const onSave = (_, state) => {
    isSaving = state === "started";
    if (isSaving) write();
    else if (isBehind && state === "completed") context.save();
    isBehind = false;
  };
  // ipywidgets notices a restart, but neither a crash nor a shutdown.
  const onStatus = () => {
    if (kernel.isDisposed || /dead|restarting/.test(kernel.status)) onDeath();
  };
  /** @type {(sender: unknown, message: any) => void} */
  const onMessage = (_, { header, content }) => {
    const tag = host.get("tag");
    if (header.msg_type === "update_display_data" && content.metadata[METADATA] === tag) {
      renewSnapshot(cells(), tag, content);
      changed();
    }
  };
  const slots = [
    [kernel?.statusChanged, onStatus],
    [kernel?.disposed, onStatus],
    [kernel?.iopubMessage, onMessage],
    [context?.saveState, onSave],
  ];
  for (const [source, slot] of slots) source?.connect(slot);
  board.on("change:saved_work", writeSoon);
  board.on("change:status", waitForRun);
  writeSoon();
  signal.addEventListener("abort", () => {
    for (const [source, slot] of slots) source?.disconnect(slot);
    board.off("change:saved_work", writeSoon);
    board.off("change:status", waitForRun);
    write();
  });
  return {
    expectSave() {
      resaveUntil = context ? Date.now() + RESAVE_WITHIN : 0;
      waitForRun();
    },
  };
}
