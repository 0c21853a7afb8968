// One head's cells in a window, and their picture.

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
    if (answer.history && this.pooling > 1) this.#leaveOutFuture();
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
    const [row, column] = [index(query, this.queries), index(key, this.keys)];
    const value = column < this.#columns(row) ? this.rows[row][column] : undefined;
    return { value, queries: this.#range(row, this.queries), keys: this.#range(column, this.keys) };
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

  /** Pooled history counts the future as 0, which would draw a line along the diagonal. */
  #leaveOutFuture() {
    const triangle = (side) => (side > 0 ? (side * (side + 1)) / 2 : 0);
    this.forEach((value, row, column) => {
      const [[top, bottom], [left, right]] = [this.#range(row, this.queries), this.#range(column, this.keys)];
      const seen = triangle(bottom - left) - triangle(top - left) - triangle(bottom - right) + triangle(top - right);
      this.rows[row][column] = (value * (bottom - top) * (right - left)) / seen;
    });
  }

  /** The positions in the nth cell along a side of the window. */
  #range(n, [start, stop]) {
    return [start + n * this.pooling, Math.min(stop, start + (n + 1) * this.pooling)];
  }

  #columns(row) {
    if (!this.causal) return Infinity;
    const [, stop] = this.#range(row, this.queries);
    return Math.ceil((stop - this.keys[0]) / this.pooling);
  }
}
