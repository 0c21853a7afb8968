// Which square of a map is in view, and the point that is being read. Keys run along x and queries along y.
// All are shares of the map's side, so that models with different tokenizers can share one camera.

import { clamp } from "./format.js";

export class Camera {
  x = 0;
  y = 0;
  size = 1;
  cursor; // {x, y}, if any
  #watchers = [];

  /** `watcher(moved)` is told of each change: of the square if `moved`, and otherwise of the cursor alone. */
  watch(watcher) {
    this.#watchers.push(watcher);
  }

  reset() {
    this.cursor = undefined;
    this.#move(0, 0, 1);
  }

  pan(x, y) {
    this.#move(this.x + x, this.y + y, this.size);
  }

  /** Changes the size, and keeps `anchor` where it is on the screen. */
  zoom(size, anchor = this.centre) {
    const ratio = Math.min(size, 1) / this.size;
    this.#move(anchor.x - (anchor.x - this.x) * ratio, anchor.y - (anchor.y - this.y) * ratio, Math.min(size, 1));
  }

  point(cursor) {
    this.cursor = cursor;
    for (const watcher of this.#watchers) watcher(false);
  }

  /** Pans just far enough to bring `point` into view, `margin` from the edge. */
  reveal(point, margin) {
    const [x, y] = ["x", "y"].map((axis) => clamp(this[axis], point[axis] + margin - this.size, point[axis] - margin));
    this.#move(x, y, this.size);
  }

  get centre() {
    return { x: this.x + this.size / 2, y: this.y + this.size / 2 };
  }

  #move(x, y, size) {
    const to = { x: clamp(x, 0, 1 - size), y: clamp(y, 0, 1 - size), size };
    if (to.x === this.x && to.y === this.y && size === this.size) return;
    Object.assign(this, to);
    for (const watcher of this.#watchers) watcher(true);
  }
}
