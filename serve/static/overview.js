// A thumbnail for every layer and head. They are one radio group, so the arrow keys move among them.

import { dark } from "./colours.js";
import { radioGroup } from "./controls.js";
import { h } from "./dom.js";

const NEAR = 3; // cells from the diagonal

export class Overview {
  element = h("div", { class: "overview", role: "radiogroup", "aria-label": "Layer and head" });
  #thumbnails = []; // [layer][head]: {layer, head, canvas, element, tile}
  #onchoose;

  constructor(onchoose) {
    this.#onchoose = onchoose;
    dark.addEventListener("change", () => this.#thumbnails.flat().forEach(paint));
  }

  reset(layers, heads) {
    const radio = radioGroup();
    const upTo = (length, make) => Array.from({ length }, (_, n) => make(n));
    const thumbnail = (layer, head) => {
      const [canvas, name] = [h("canvas"), `Layer ${layer}, head ${head}`];
      const element = radio(canvas, () => this.#onchoose({ layer, head }), { "aria-label": name, title: name });
      return { layer, head, canvas, element };
    };
    this.#thumbnails = upTo(layers, (layer) => upTo(heads, (head) => thumbnail(layer, head)));
    this.element.style.setProperty("--heads", heads);
    this.element.replaceChildren(
      h("span"),
      ...upTo(heads, (head) => h("span", {}, `H${head}`)),
      ...this.#thumbnails.flatMap((row, layer) => [h("span", {}, `L${layer}`), ...row.map(({ element }) => element)]),
    );
  }

  fill(layer, tiles) {
    this.#thumbnails[layer].forEach((thumbnail, head) => paint(Object.assign(thumbnail, { tile: tiles[head] })));
  }

  /** Marks a head, and returns its tile if that has come. */
  select({ layer, head }) {
    const { element, tile } = this.#thumbnails[layer][head];
    element.control.checked = true;
    return tile;
  }

  /** The head that looks most sharply at something other than the first token and its own neighbours. */
  mostStriking() {
    const scored = this.#thumbnails.flat().map(({ layer, head, tile }) => {
      let score = 0;
      tile.forEach((value, row, column) => (score += column && row - column > NEAR ? value ** 2 : 0));
      return { layer, head, score };
    });
    return scored.reduce((best, other) => (other.score > best.score ? other : best));
  }
}

function paint({ canvas, tile }) {
  if (!tile) return;
  canvas.width = canvas.height = Math.max(tile.picture.width, tile.picture.height);
  canvas.getContext("2d").drawImage(tile.picture, 0, 0);
  canvas.classList.add("filled");
}
