// Mounts HTML that Python rendered, and reports clicks and keys. It knows nothing of decoding.
//
// The HTML speaks to it through attributes:
//   data-pick   selectable, as "step:sample:token"    data-from  the pick that this one extends
//   data-jump   selects another element's pick        data-act   an action for Python
//   data-keep   keeps its size, scroll and focus      data-keys  arrow keys move the selection
//   data-lane   a row of picks                        data-copy  copies the nearby <pre>
//   data-page   which part of a long view this is     data-turn  goes to the next or last part
//   data-hold   does not shrink while it is filled    data-streaming  text is being added
//   data-tiles  a chart of buttons, among which arrow keys move the focus

/** @typedef {{ pick: (key: string) => void, act: (action: string) => void }} Listener */

/** @type {(root: ParentNode, selector: string) => HTMLElement[]} */
export const all = (root, selector) =>
  /** @type {HTMLElement[]} */ ([...root.querySelectorAll(selector)]);

/** @type {(event: Event, selector: string) => HTMLElement | null} */
const hit = (event, selector) => /** @type {Element} */ (event.target).closest(selector);

/** @type {(root: ParentNode, name: string, value: string) => HTMLElement[]} */
const having = (root, name, value) => all(root, `[data-${name}="${CSS.escape(value)}"]`);

/** @type {(element: HTMLElement) => number} */
const stepOf = (element) => Number.parseInt(element.dataset.pick ?? "", 10);

/**
 * Mark a pick and its ancestors in the lattice, and nothing else.
 * @type {(root: Element, key: string | undefined, mark: string) => void}
 */
function light(root, key, mark) {
  for (const element of all(root, `.${mark}`)) element.classList.remove(mark);
  const nodes = new Map(all(root, "[data-from]").map((node) => [node.dataset.pick, node]));
  for (let node = nodes.get(key); node; node = nodes.get(node.dataset.from)) {
    node.classList.add(mark);
  }
}

/**
 * Scroll a pick into view within its own box; the notebook stays where it is.
 * @type {(element: Element) => void}
 */
function reveal(element) {
  const box = element.closest("[data-keys]");
  if (!box) return;
  const [inner, outer] = [element.getBoundingClientRect(), box.getBoundingClientRect()];
  if (inner.left < outer.left || inner.right > outer.right) {
    box.scrollLeft += inner.left - outer.left - outer.width / 2;
  }
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    box.scrollTop += inner.top - outer.top - outer.height / 2;
  }
}

/**
 * The pick that an arrow key leads to.
 * @type {(box: Element, from: HTMLElement, key: string) => HTMLElement | undefined}
 */
function neighbour(box, from, key) {
  const lane = from.closest("[data-lane]");
  const picks = all(lane ?? box, "[data-pick]");
  const shift = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  if (key === "Home") return picks[0];
  if (key === "End") return picks.find((p) => stepOf(p) === stepOf(picks.at(-1) ?? from));
  if (key === "ArrowUp" || key === "ArrowDown") {
    if (!lane)
      return picks.filter((p) => stepOf(p) === stepOf(from)).find(beside(picks, from, shift));
    const lanes = all(box, "[data-lane]");
    const other = lanes[lanes.indexOf(/** @type {HTMLElement} */ (lane)) + shift];
    const there = other ? all(other, "[data-pick]") : [];
    return there.find((p) => stepOf(p) === stepOf(from)) ?? there.at(-1);
  }
  const column = picks.filter((p) => stepOf(p) === stepOf(from) + shift);
  const related = (/** @type {HTMLElement} */ p) =>
    p.dataset.from === from.dataset.pick || p.dataset.pick === from.dataset.from;
  return column.find(related) ?? column[0];
}

/** @type {(picks: HTMLElement[], from: HTMLElement, shift: number) => (p: HTMLElement) => boolean} */
const beside = (picks, from, shift) => (p) => p === picks[picks.indexOf(from) + shift];

/**
 * The tile beside, above or below another.
 * @type {(from: HTMLElement, key: string) => HTMLElement | undefined}
 */
function nextTile(from, key) {
  const tiles = all(from.parentElement ?? from, "button");
  const shift = key === "ArrowLeft" || key === "ArrowUp" ? -1 : 1;
  if (key === "ArrowLeft" || key === "ArrowRight") return tiles[tiles.indexOf(from) + shift];
  const [x, y] = [from.offsetLeft + 1, from.offsetTop + from.offsetHeight * (0.5 + shift)];
  const covers = (/** @type {HTMLElement} */ tile) =>
    tile.offsetLeft <= x &&
    x < tile.offsetLeft + tile.offsetWidth &&
    Math.abs(tile.offsetTop + tile.offsetHeight / 2 - y) < 2;
  return tiles.filter(covers).at(-1);
}

/** @type {(box: Element) => HTMLElement | undefined} */
const newest = (box) => all(box, ".dk-chip").at(-1);

/**
 * Whether a box is to stay with the end of its text. Scrolling away from a stream lets go of it.
 * @type {(box: HTMLElement) => boolean}
 */
function isFollowing(box) {
  const [tail, outer] = [newest(box)?.getBoundingClientRect(), box.getBoundingClientRect()];
  return !tail || (tail.top < outer.bottom && tail.bottom > outer.top);
}

/**
 * What a new copy of a `data-keep` element takes over from the old one.
 * @type {(old: HTMLElement) => (element: HTMLElement) => void}
 */
function handover(old) {
  const at = { left: old.scrollLeft, top: old.scrollTop };
  const [open, height] = [old.hasAttribute("open"), old.offsetHeight];
  const dragged = old.style.height; // by the handle in its corner
  const focused = document.activeElement?.closest("[data-keep]") === old;
  const following = "streaming" in old.dataset ? isFollowing(old) : undefined;
  return (element) => {
    element.toggleAttribute("open", open);
    if (dragged) element.style.height = dragged;
    else if ("hold" in element.dataset) element.style.minHeight = `${height}px`;
    if (at.left || at.top) element.scrollTo(at);
    const tail = (following ?? "streaming" in element.dataset) && newest(element);
    if (tail) {
      const below = tail.getBoundingClientRect().bottom - element.getBoundingClientRect().bottom;
      element.scrollTop += below + 10;
    }
    if (focused) (element.querySelector("summary") ?? element).focus({ preventScroll: true });
  };
}

/**
 * Give `old` the content of `fresh`. Most of it is the same, and styling a new element is slow.
 * @type {(old: Element, fresh: ParentNode) => void}
 */
function morph(old, fresh) {
  const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
  for (const spare of olds.slice(news.length)) spare.remove();
  const kind = (/** @type {Element} */ e) => `${e.tagName} ${e.getAttribute("data-keep")}`;
  for (const [i, node] of news.entries()) {
    const was = olds[i];
    if (!was) old.append(node);
    else if (was.isEqualNode(node)) continue;
    else if (was instanceof Text && node instanceof Text) was.data = node.data;
    else if (was instanceof Element && node instanceof Element && kind(was) === kind(node)) {
      for (const name of was.getAttributeNames()) {
        if (!node.hasAttribute(name)) was.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (was.getAttribute(name) !== value) was.setAttribute(name, value);
      }
      morph(was, node);
    } else was.replaceWith(node);
  }
}

/**
 * @param {HTMLElement} root
 * @param {Listener} listener
 */
export function mount(root, listener) {
  let selected = "";
  /** @type {HTMLElement | undefined} One token can be in several lanes; keys follow this one. */
  let cursor;

  /** @type {(key: string, scroll?: boolean) => void} */
  function select(key, scroll = false) {
    selected = key;
    for (const element of all(root, ".dk-selected")) element.classList.remove("dk-selected");
    for (const element of having(root, "pick", key)) element.classList.add("dk-selected");
    light(root, key, "dk-ancestor");
    if (!scroll) return;
    for (const box of all(root, "[data-keys]")) {
      const element = current(box);
      if (element) reveal(element);
    }
  }

  /** @type {(box: Element) => HTMLElement | undefined} */
  function current(box) {
    const marked = all(box, ".dk-selected");
    return marked.find((element) => element === cursor) ?? marked[0];
  }

  /** @type {(key: string, element?: HTMLElement) => void} */
  function pick(key, element) {
    cursor = element;
    select(key, true);
    listener.pick(key);
  }

  /**
   * The panels of a board take each turn together, so that the page is laid out only once.
   * @type {(html: string) => Promise<void>}
   */
  async function paint(html) {
    const kept = new Map(all(root, "[data-keep]").map((old) => [old.dataset.keep, handover(old)]));
    const page = () => all(root, "[data-page]")[0]?.dataset.page;
    const before = page();
    await null;
    morph(root, Object.assign(document.createElement("template"), { innerHTML: html }).content);
    await null;
    for (const element of all(root, "[data-keep]")) kept.get(element.dataset.keep)?.(element);
    select(selected, page() !== before);
  }

  root.addEventListener("click", async (event) => {
    const target = hit(event, "[data-pick], [data-jump], [data-act], [data-copy]");
    if (!target) return;
    const { pick: key, jump, act } = target.dataset;
    if (key ?? jump) return pick(key ?? jump ?? "", target);
    if (act) return listener.act(act);
    const code = /** @type {HTMLElement} */ (root.querySelector("pre"));
    try {
      await navigator.clipboard.writeText(code.textContent ?? "");
      target.textContent = "Copied ✓";
    } catch {
      // Browsers give no clipboard to a page that is served over plain HTTP.
      code.closest("details")?.setAttribute("open", "");
      getSelection()?.selectAllChildren(code);
      target.textContent = "Selected: now copy";
    }
  });
  root.addEventListener("pointerover", (event) => {
    light(root, hit(event, "[data-pick]")?.dataset.pick, "dk-lit");
  });
  root.addEventListener("pointerleave", () => light(root, undefined, "dk-lit"));
  root.addEventListener("keydown", (event) => {
    const box = hit(event, "[data-keys], [data-tiles]");
    if (!box || !/^(Arrow|Home|End)/.test(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    if ("tiles" in box.dataset) return nextTile(hit(event, "button") ?? box, event.key)?.focus();
    const from = current(box);
    const to = from ? neighbour(box, from, event.key) : all(box, "[data-pick]")[0];
    if (to) return pick(to.dataset.pick ?? "", to);
    const way = { ArrowLeft: "earlier", ArrowRight: "later" }[event.key];
    if (way && box.dataset.page) having(root, "turn", way)[0]?.click();
  });
  return { paint, select };
}
