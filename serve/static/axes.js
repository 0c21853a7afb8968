// What stands around a heat map: tokens along its axes where they fit, or else positions, and the colour bar.

import { palette } from "./colours.js";
import { h } from "./dom.js";
import { clamp, label, whole } from "./format.js";

const LEAST_STEP = 8.5; // pixels a token, for tokens to be written
const GAP = 6; // pixels between the plot and its labels

export function drawAxes(context, { queries, keys, text, cell, place, plot, ink }) {
  const worded = place.step >= LEAST_STEP;
  const size = worded ? clamp(place.step - 0.5, 9, 13) : 11;
  Object.assign(context, { textAlign: "right", textBaseline: "middle" });

  function write(range, tokens, at, first, marked) {
    for (const position of worded ? every(1, range) : every(roundStep(56 / place.step), range)) {
      const along = at(position + 0.5);
      if (along < first || along > first + plot.side) continue;
      const strong = worded && position === marked;
      context.font = `${strong ? 700 : 400} ${size}px ${ink.font}`;
      context.fillStyle = strong ? ink.strong : ink.soft;
      const words = worded ? label(tokens[position]) : whole(position);
      context.fillText(shortened(context, words, plot.margin - GAP), -GAP, along);
      if (!worded) context.fillRect(-3, along - 0.5, 3, 1);
    }
  }

  context.save();
  context.translate(plot.left, 0);
  write(queries, text.query_tokens, place.y, plot.top, cell?.queries[0]);
  context.translate(-plot.left, plot.top + plot.side);
  context.rotate(-Math.PI / 2);
  write(keys, text.key_tokens, place.x, plot.left, cell?.keys[0]);
  context.restore();
}

const every = (step, [start, stop]) =>
  Array.from(
    { length: Math.ceil(stop / step) - Math.ceil(start / step) },
    (_, n) => (Math.ceil(start / step) + n) * step,
  );

/** The first of 1, 2, 5, 10, 20… that reaches `least`. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => power * factor >= least);
}

function shortened(context, words, width) {
  const letters = [...words];
  while (letters.length > 1 && context.measureText(words).width > width) {
    letters.pop();
    words = `${letters.join("")}…`;
  }
  return words;
}

export function colourBar({ name, ticks }) {
  const bar = h("canvas", { width: palette().length, height: 1 });
  bar.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(palette().buffer), bar.width), 0, 0);
  return [
    h("span", {}, name),
    h(
      "div",
      {},
      bar,
      h(
        "p",
        {},
        ticks.map((tick) => h("span", {}, tick)),
      ),
    ),
  ];
}
