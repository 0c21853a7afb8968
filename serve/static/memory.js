// What a selective model has forgotten: a strip per layer of the tokens that it still holds.

import { post } from "./api.js";
import { radioGroup } from "./controls.js";
import { eachFrame, h } from "./dom.js";
import { percent } from "./format.js";

const MAX_COLUMNS = 240; // of a strip

export class Memory {
  element = h("div", { class: "memory" });
  #onchange;
  #model;
  #layers = []; // {number, diedAt: [position], strip, share}
  #chosen; // a layer's number, or undefined for all
  #now = 0;

  /** `onchange` gets a function that says how far the token at a position is forgotten, from 0 to 1. */
  constructor(onchange) {
    this.#onchange = onchange;
  }

  reset(model) {
    if (model !== this.#model) this.#chosen = undefined;
    this.#model = model;
    this.#layers = [];
    const words = this.#forgets
      ? "Shown when the text is written."
      : "Only selective layers forget. This model has none.";
    this.element.replaceChildren(h("h3", {}, "Memory"), h("p", { class: "hint" }, words));
  }

  /** Takes the ids as they were sampled, since their text might be split otherwise if it were read again. */
  async load(ids, signal) {
    if (!this.#forgets) return;
    const least = { heads: [0], queries: [0, 1], max_size: 1, tokens: false }; // only died_at is wanted
    const asked = { model: this.#model.name, token_ids: ids, view: "history", ...least };
    const { died_at } = await post("attention-map", asked, signal);
    const radio = radioGroup();
    const option = (number, ...content) =>
      radio(content, () => ((this.#chosen = number), this.#update()), { checked: number === this.#chosen });
    this.#layers = died_at.map((deaths, number) => {
      const diedAt = Float64Array.from(deaths, (position) => position ?? Infinity);
      const strip = h("canvas", { width: Math.min(ids.length, MAX_COLUMNS), height: 1 });
      return { number, diedAt, strip, share: h("span") };
    });
    this.element.replaceChildren(
      h("h3", {}, "Still in memory at this token"),
      h(
        "div",
        { role: "radiogroup", "aria-label": "Layer whose forgotten tokens fade" },
        option(undefined, h("span", {}, "All layers")),
        this.#layers.map(({ number, strip, share }) => option(number, h("span", {}, `Layer ${number}`), strip, share)),
      ),
      h("p", { class: "hint" }, "Forgotten tokens fade in the text. Choose a layer to read what it alone has kept."),
    );
    this.#update();
  }

  /** Shows the memory as the query at `position` found it. */
  moveTo(position) {
    this.#now = position;
    this.#update();
  }

  get #forgets() {
    return this.#model.operators.includes("selective");
  }

  #update = eachFrame(() => {
    if (!this.#layers.length) return;
    for (const layer of this.#layers) this.#draw(layer);
    const shown = this.#layers.filter(({ number }) => number === (this.#chosen ?? number));
    this.#onchange((position) => shown.filter(({ diedAt }) => diedAt[position] <= this.#now).length / shown.length);
  });

  #draw({ diedAt, strip, share }) {
    const alive = new Uint32Array(strip.width);
    const perColumn = diedAt.length / strip.width;
    for (let key = 0; key <= this.#now; key++) if (diedAt[key] > this.#now) alive[Math.floor(key / perColumn)]++;
    share.textContent = percent(alive.reduce((sum, keys) => sum + keys) / (this.#now + 1));

    const context = strip.getContext("2d");
    context.clearRect(0, 0, strip.width, 1);
    context.fillStyle = getComputedStyle(strip).color;
    context.globalAlpha = 0.13;
    context.fillRect(0, 0, Math.ceil((this.#now + 1) / perColumn), 1);
    alive.forEach((keys, column) => {
      context.globalAlpha = keys && Math.min(1, 0.25 + keys / perColumn); // a lone survivor in a book still shows
      context.fillRect(column, 0, 1, 1);
    });
  }
}
