// One model in the Map view. It makes the requests: the tokens, an overview layer by layer, and the window in view.

import { post, request } from "./api.js";
import { button } from "./controls.js";
import { afterPause, h, save } from "./dom.js";
import { count, whole } from "./format.js";
import { steer } from "./gestures.js";
import { Heatmap } from "./heatmap.js";
import { Overview } from "./overview.js";
import { Status } from "./status.js";
import { Tile } from "./tile.js";

const CELLS = 320; // a side of the heat map
const THUMBNAIL_CELLS = 64;
const LONG = 2000; // tokens, past which the first layer is shown without waiting for the others
const FORMATS = { png: "PNG", json: "JSON", npy: "NumPy" };

export class Panel {
  #heatmap;
  #model;
  #subject; // what every request says: the model, the text and the view
  #chosen; // {layer, head}
  #wanted; // the user's choice, which outlasts the text
  #overview = new Overview((chosen) => this.#choose((this.#wanted = chosen)));
  #title = h("h3");
  #reading = new Status();
  #zooming = new Status();
  #saving = new Status();

  constructor(camera) {
    this.#heatmap = new Heatmap(camera);
    const downloads = Object.entries(FORMATS).map(([format, words]) =>
      button(words, () => this.#download(format), { "aria-label": `Download ${words}` }),
    );
    const zoom = h("div", { class: "actions" }, steer(this.#heatmap, camera));
    this.element = h(
      "div",
      { class: "card panel" },
      h("div", { class: "heading" }, h("div", {}, this.#title, this.#reading.element), zoom),
      this.#overview.element,
      this.#heatmap.element,
      h(
        "div",
        { class: "toolbar" },
        [this.#heatmap.legend, this.#zooming.element],
        h("div", { class: "actions" }, this.#saving.element, h("span", { class: "hint" }, "Download"), downloads),
      ),
    );
    const refresh = afterPause(120, () => this.#fetchWindow());
    camera.watch((moved) => moved && refresh());
  }

  /** Without a model, the panel hides. */
  show(model, text, view) {
    const languages = model?.pairs?.[0];
    const same = model === this.#model && text === this.#subject?.text && view === this.#subject.view;
    if (same && ![this.#reading, this.#zooming].some((status) => status.failed)) return;
    if (model !== this.#model) this.#wanted = undefined;
    else if (text === this.#subject?.text) this.#wanted = this.#chosen ?? this.#wanted; // the same head in another view
    this.#chosen = undefined;
    this.#model = model;
    this.#subject = { model: model?.name, text, view, languages };
    this.#reading.cancel();
    this.#zooming.cancel();
    this.#heatmap.reset();
    this.element.hidden = !model;
    if (model) this.#reading.run("Reading the text…", (signal) => this.#read(signal));
  }

  async #read(signal) {
    this.#title.textContent = this.#model.name;
    this.#overview.element.inert = true;
    if (!this.#subject.text.trim()) throw new Error("Write or open a text to map.");
    const { text, layers, heads } = await this.#survey(signal);
    const tokens = count(text.key_length, "token");
    this.#heatmap.reset(text);
    this.#overview.reset(layers, heads);
    this.#overview.element.inert = false;
    const early = this.#wanted ?? (text.key_length > LONG && { layer: 0, head: 0 });
    if (early) this.#choose(early);

    for (let layer = 0; layer < layers; layer++) {
      this.#reading.say(`${tokens}. Mapping layer ${layer}…`);
      const answer = await this.#fetch({ layers: [layer], max_size: THUMBNAIL_CELLS }, signal);
      const tiles = answer.heads.map((head) => new Tile(answer, head));
      this.#overview.fill(layer, tiles);
    }
    if (!this.#chosen) this.#choose(this.#overview.mostStriking());
    return tokens;
  }

  /** The tokens and the model's shape. A language model is spared all but one row: its queries are its keys. */
  async #survey(signal) {
    const { layers, heads } = this.#model;
    const least = layers && { layers: [0], queries: [0, 1] };
    const text = await this.#fetch({ ...least, max_size: 1, tokens: true }, signal);
    if (layers) return { text: { ...text, query_tokens: text.key_tokens }, layers, heads };
    return { text, layers: text.layers.length, heads: text.heads.length };
  }

  #choose(chosen) {
    this.#chosen = chosen;
    this.#title.textContent = `${this.#model.name}, layer ${chosen.layer}, head ${chosen.head}`;
    this.#heatmap.clear(this.#overview.select(chosen));
    this.#fetchWindow();
  }

  #fetchWindow() {
    if (!this.#chosen) return;
    const options = this.#inView;
    if (options.queries[0] >= options.queries[1] || options.keys[0] >= options.keys[1]) return this.#zooming.cancel();
    this.#zooming.run("Drawing…", async (signal) => {
      const answer = await this.#fetch({ ...options, max_size: CELLS }, signal);
      this.#heatmap.add(new Tile(answer, 0));
      const cell =
        answer.pooling > 1 ? `${whole(answer.pooling)} × ${whole(answer.pooling)} tokens` : "one pair of tokens";
      return `A cell is ${cell}. Scroll or pinch to zoom, and drag to move.`;
    });
  }

  #download(format) {
    if (!this.#chosen) return;
    const { model, view } = this.#subject;
    const name = `${model}-${view}-layer${this.#chosen.layer}-head${this.#chosen.head}.${format}`;
    this.#saving.run("Preparing…", async (signal) => {
      save(await (await request("attention-map", { ...this.#subject, ...this.#inView, format }, signal)).blob(), name);
    });
  }

  #fetch(options, signal) {
    return post("attention-map", { ...this.#subject, tokens: false, ...options }, signal);
  }

  get #inView() {
    return { layers: [this.#chosen.layer], heads: [this.#chosen.head], ...this.#heatmap.window };
  }
}
