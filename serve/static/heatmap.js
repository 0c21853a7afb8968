// One head's map as the camera sees it. Coarser tiles stand in, stretched, until the window's own tile has come.

import { colourBar, drawAxes } from "./axes.js";
import { dark } from "./colours.js";
import { eachFrame, h } from "./dom.js";
import { clamp, count, precise, quote, whole } from "./format.js";

const HELP = "Heat map. Arrow keys read cells, Shift with an arrow moves, plus and minus zoom, and 0 shows all.";
const PAD = 8; // pixels above the plot and to its right
const SLACK = 1e-6; // tokens, against rounding

export class Heatmap {
  canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": HELP });
  #readout = h("div", { class: "readout", "aria-live": "polite", hidden: true });
  element = h("div", { class: "heatmap" }, this.canvas, this.#readout);
  legend = h("div", { class: "legend" });
  text; // an answer with the whole text's tokens
  #camera;
  #backdrop; // a tile of the whole map
  #tile;

  constructor(camera) {
    this.#camera = camera;
    camera.watch(this.#redraw);
    dark.addEventListener("change", this.#redraw);
    new ResizeObserver(this.#redraw).observe(this.canvas);
  }

  reset(text) {
    this.text = text;
    this.clear();
  }

  clear(backdrop) {
    this.#backdrop = this.#tile = backdrop;
    this.#redraw();
  }

  add(tile) {
    this.#tile = tile;
    if (this.#camera.size === 1) this.#backdrop = tile;
    this.#redraw();
  }

  /** Tokens along the side of the whole map. */
  get length() {
    return Math.max(this.text.query_length, this.text.key_length);
  }

  get pooling() {
    return this.#tile?.pooling ?? 1;
  }

  /** The queries and keys in view, as [start, stop]. */
  get window() {
    const { x, y, size } = this.#camera;
    const range = (from, most) => [
      Math.floor(from * this.length + SLACK),
      Math.min(most, Math.ceil((from + size) * this.length - SLACK)),
    ];
    return { queries: range(y, this.text.query_length), keys: range(x, this.text.key_length) };
  }

  /** The square inside the axes, in CSS pixels. */
  get plot() {
    const width = this.canvas.clientWidth;
    const margin = width < 440 ? 54 : 76;
    return { left: margin, top: PAD, side: width - margin - PAD, margin };
  }

  #redraw = eachFrame(() => {
    const { canvas } = this;
    canvas.width = canvas.height = Math.round(canvas.clientWidth * devicePixelRatio);
    this.#readout.hidden = true;
    this.legend.replaceChildren();
    canvas.classList.toggle("empty", !this.#tile);
    if (!this.text || !canvas.width) return;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);

    const { plot, length } = this;
    const { x, y, size, cursor } = this.#camera;
    const step = plot.side / (size * length); // pixels a token
    const place = {
      step,
      x: (key) => plot.left + (key - x * length) * step,
      y: (query) => plot.top + (query - y * length) * step,
    };
    const cell = cursor && this.#tile?.cellAt(Math.floor(cursor.y * length), Math.floor(cursor.x * length));
    const style = getComputedStyle(canvas);
    const ink = { strong: style.color, soft: style.borderTopColor, cool: style.caretColor, font: style.fontFamily };

    context.save();
    context.beginPath();
    context.rect(plot.left, plot.top, plot.side, plot.side);
    context.clip();
    for (const tile of new Set([this.#backdrop, this.#tile])) if (tile) drawTile(context, tile, place);
    if (this.#tile?.diedAt && this.#tile.pooling === 1) drawDeaths(context, this.#tile, place, ink);
    if (cell) drawCursor(context, cell, place, plot, ink);
    context.restore();
    drawAxes(context, { ...this.window, text: this.text, cell, place, plot, ink });
    if (this.#tile) this.legend.append(...colourBar(this.#tile.scale));
    if (cell) this.#read(cell, place);
  });

  #read({ value, queries, keys }, place) {
    const line = (names, tokens, [start, stop]) => [
      h(
        "span",
        {},
        stop - start > 1 ? `${names[1]} ${whole(start)}–${whole(stop - 1)}` : `${names[0]} ${whole(start)}`,
      ),
      quote(tokens, start),
    ];
    const { diedAt, scale, pooling } = this.#tile;
    const death = pooling === 1 && diedAt?.[keys[0] - this.#tile.keys[0]];
    const readout = this.#readout;
    readout.replaceChildren(
      value === undefined
        ? h("p", {}, "A query can’t see later keys.")
        : h("p", {}, h("b", {}, precise(value)), ` ${scale.name}`),
      ...line(["Query", "Queries"], this.text.query_tokens, queries),
      ...line(["Key", "Keys"], this.text.key_tokens, keys),
      ...(death
        ? [h("p", {}, `The key is forgotten at ${whole(death)}, after ${count(death - keys[0], "token")}.`)]
        : []),
    );
    readout.hidden = false;
    const above = place.y(queries[0]) - readout.offsetHeight - 14;
    readout.style.left = `${clamp(place.x(keys[1]) + 14, 0, this.canvas.clientWidth - readout.offsetWidth)}px`;
    readout.style.top = `${above > 0 ? above : place.y(queries[1]) + 14}px`;
  }
}

function drawTile(context, { picture, queries, keys, pooling }, { x, y, step }) {
  const [left, top, cell] = [x(keys[0]), y(queries[0]), pooling * step];
  context.clearRect(left, top, x(keys[1]) - left, y(queries[1]) - top);
  context.imageSmoothingEnabled = false;
  context.drawImage(picture, left, top, picture.width * cell, picture.height * cell);
}

/** A line across each key's column, where it is forgotten. */
function drawDeaths(context, { diedAt, keys }, { x, y, step }, ink) {
  context.fillStyle = ink.cool;
  diedAt.forEach((query, n) => query === null || context.fillRect(x(keys[0] + n), y(query) - 1, step, 2));
}

function drawCursor(context, { queries, keys }, { x, y }, plot, ink) {
  const [left, top, width, height] = [
    x(keys[0]),
    y(queries[0]),
    x(keys[1]) - x(keys[0]),
    y(queries[1]) - y(queries[0]),
  ];
  context.fillStyle = context.strokeStyle = ink.cool;
  context.lineWidth = 2;
  context.strokeRect(left - 1, top - 1, width + 2, height + 2);
  context.globalAlpha = 0.14;
  context.fillRect(plot.left, top, left - plot.left, height);
  context.fillRect(left, top + height, width, plot.side);
}
