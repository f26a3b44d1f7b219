// The script of an exported page. It computes nothing: it looks up HTML that Python rendered.

import { all, mount } from "./panel.js";

const BEFORE_CHANGE = 5; // tokens of the old text

/**
 * The format that lesson/contents.py writes.
 * @typedef {{ summary: number, overview: number, origins: number, details: Record<string, number> }} View
 * @typedef {{ lines: string[], fragments: number[][], views: Record<string, View> }} Contents
 */

/** @type {(packed: string) => Promise<Contents>} */
function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

/** @typedef {{ id: string | undefined, text: string }} Token */

/**
 * What a chip shows now. A redraw reuses its element for another token.
 * @type {(chip: HTMLElement) => Token}
 */
const tokenOf = (chip) => ({ id: chip.dataset.pick?.split(":")[2], text: chip.textContent ?? "" });

/**
 * Mark the first token that a move changed, and put the old text under the new one.
 * @type {(box: Element | undefined, old: Token[], chips: HTMLElement[]) => string} in words
 */
function markChange(box, old, chips) {
  const differs = chips.findIndex((chip, step) => tokenOf(chip).id !== old[step]?.id);
  const change = differs < 0 ? chips.length : differs;
  if (differs < 0 && old.length === chips.length) {
    box?.replaceChildren("The same text: that change flipped no token.");
    return "The text stays the same.";
  }
  chips[change]?.classList.add("dk-change");
  const from = Math.max(change - BEFORE_CHANGE, 0);
  const copies = old.slice(from).map(({ text: textContent }, place) => {
    const className =
      from + place < change ? "dk-shared" : from + place > change ? "" : "dk-change";
    return Object.assign(document.createElement("span"), { className, textContent });
  });
  box?.replaceChildren(from ? "…" : "", ...copies);
  const text = chips.map((chip) => chip.textContent).join("");
  return `The text changes at step ${change}. It is now: ${text.replaceAll("·", " ")}`;
}

/**
 * A slider counts its notches, so its value is written beside it and told to screen readers.
 * @type {(slider: HTMLInputElement) => void}
 */
function writeValue(slider) {
  const text = slider.list?.options[slider.valueAsNumber].label;
  if (text === undefined) return; // a menu
  slider.setAttribute("aria-valuetext", text);
  slider.parentElement?.querySelector("b")?.replaceChildren(text);
}

/**
 * @param {Document} page
 * @param {{ view: string, pick: string }} opening
 * @param {string} packed
 */
export async function openLesson(page, opening, packed) {
  page.querySelector("main")?.setAttribute("aria-busy", "true");
  const { lines, fragments, views } = await unpack(packed);
  /** @type {(fragment: number | undefined) => string} */
  const html = (fragment) => (fragments[fragment ?? -1] ?? []).map((i) => lines[i]).join("\n");
  const sliders = /** @type {HTMLInputElement[]} */ (all(page, ".dk-sliders [name]"));
  const stepSlider = /** @type {HTMLInputElement | null} */ (page.querySelector("#step"));
  const boxes = all(page, "#summary, #overview, #detail, #origins");
  const [summary, overview, detail, origins] = boxes.map((box) => mount(box, { pick, act: zoom }));
  let view = views[opening.view];
  // What the reader is looking at. It outlasts a position whose text is too short to have it.
  let [lane, step] = [0, 0];

  const lanes = () => all(page, "[data-lane]").map((row) => all(row, "[data-pick]"));
  const chips = () => lanes()[lane] ?? lanes()[0] ?? [];
  /** @type {(text: string) => void} */
  const announce = (text) => page.querySelector("#announcement")?.replaceChildren(text);

  /**
   * Show a token's table.
   * @type {(key: string) => Promise<string>} the token and its figures, in words
   */
  async function select(key) {
    const [at, sample] = key.split(":");
    overview.select(key, true);
    for (const part of all(page, "[data-sample]")) part.hidden = part.dataset.sample !== sample;
    const chip = all(page, "#overview .dk-selected")[0];
    const words = `${chip?.textContent} ${chip?.title ?? ""}`;
    if (stepSlider) {
      Object.assign(stepSlider, { max: chips().length - 1, value: at });
      stepSlider.setAttribute("aria-valuetext", words);
    }
    await detail.paint(html(view.details[key && `${at}:${sample}`]));
    return words;
  }

  /** @type {(key: string) => Promise<void>} */
  async function pick(key) {
    const holding = lanes().map((row) => row.some((chip) => chip.dataset.pick === key));
    lane = holding[lane] ? lane : Math.max(holding.indexOf(true), 0);
    step = Number.parseInt(key, 10) || 0;
    announce(await select(key));
  }

  const selectStep = () => select((chips()[step] ?? chips().at(-1))?.dataset.pick ?? "");

  /** @type {(key: string) => Promise<void>} */
  async function show(key) {
    view = views[key];
    await Promise.all([
      summary.paint(html(view.summary)),
      overview.paint(html(view.overview)),
      origins.paint(html(view.origins)),
    ]);
    await selectStep();
  }

  /**
   * A tree's page may lack its least likely boxes. The nearest one above stands in.
   * @type {(action: string) => Promise<void>}
   */
  function zoom(action) {
    return action in views ? show(action) : zoom(action.replace(/,?\d+$/, ""));
  }

  async function move() {
    const old = lanes().map((row) => row.map(tokenOf));
    sliders.forEach(writeValue);
    await show(sliders.map((slider) => slider.value).join());
    // Beams change places, so only samples can each be set against their old text.
    if (page.querySelector(".dk-ribbon")) {
      for (const [i, row] of lanes().slice(0, old.length).entries())
        markChange(undefined, old[i], row);
    }
    announce(markChange(all(page, "[data-before]")[0], old[lane] ?? old[0] ?? [], chips()));
  }

  for (const slider of sliders) slider.addEventListener("input", move);
  stepSlider?.addEventListener("input", () => {
    step = stepSlider.valueAsNumber;
    selectStep();
  });
  sliders.forEach(writeValue);
  await pick(opening.pick);
  announce("");
  for (const control of all(page, ".dk-control [disabled]")) control.removeAttribute("disabled");
  page.querySelector("main")?.setAttribute("aria-busy", "false");
}
