// One head's cells in a window, as the server sent them, and their picture.

import { palette, scaleFor } from "./colours.js";
import { h } from "./dom.js";

export class Tile {
  #picture;
  #palette;

  /** The first layer of an answer, and the head at `index` in it. */
  constructor(answer, index) {
    this.rows = (answer.weights ?? answer.history)[0][index];
    this.queries = answer.queries;
    this.keys = answer.keys;
    this.pooling = answer.pooling;
    this.diedAt = answer.died_at?.[0];
    this.causal = answer.kind === "language model";
    this.scale = scaleFor(answer, this);
  }

  /** Calls `visit(value, row, column)` for each cell but those whose keys all come after their queries. */
  forEach(visit) {
    this.rows.forEach((values, row) => {
      const stop = Math.min(values.length, this.#columns(row));
      for (let column = 0; column < stop; column++) visit(values[column], row, column);
    });
  }

  /** The cell that holds a pair of positions, if any: {value, queries, keys}, with ranges as [start, stop]. */
  cellAt(query, key) {
    const inside = (position, [start, stop]) => position >= start && position < stop;
    if (!inside(query, this.queries) || !inside(key, this.keys)) return undefined;
    const index = (position, [start]) => Math.floor((position - start) / this.pooling);
    const range = (n, [start, stop]) => [start + n * this.pooling, Math.min(stop, start + (n + 1) * this.pooling)];
    const [row, column] = [index(query, this.queries), index(key, this.keys)];
    const value = column < this.#columns(row) ? this.rows[row][column] : undefined;
    return { value, queries: range(row, this.queries), keys: range(column, this.keys) };
  }

  /** A canvas with a pixel a cell. */
  get picture() {
    if (this.#palette === palette()) return this.#picture;
    const colours = (this.#palette = palette());
    const image = new ImageData(this.rows[0].length, this.rows.length);
    const pixels = new Uint32Array(image.data.buffer);
    this.forEach((value, row, column) => {
      pixels[row * image.width + column] = colours[Math.round(this.scale.share(value) * (colours.length - 1))];
    });
    this.#picture = h("canvas", { width: image.width, height: image.height });
    this.#picture.getContext("2d").putImageData(image, 0, 0);
    return this.#picture;
  }

  #columns(row) {
    if (!this.causal) return Infinity;
    const stop = Math.min(this.queries[1], this.queries[0] + (row + 1) * this.pooling);
    return Math.ceil((stop - this.keys[0]) / this.pooling);
  }
}
