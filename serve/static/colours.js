// From a value to a colour. Ramps start near the page's own colour, so that they suit both light and dark.

import { h } from "./dom.js";
import { clamp, precise } from "./format.js";

export const dark = matchMedia("(prefers-color-scheme: dark)");

const POWERS = "⁰¹²³⁴⁵⁶⁷⁸⁹";
const LIGHT = ramp(["#f6f2e9", "#fbe0b0", "#f8b069", "#e8703a", "#b5324a", "#651a55", "#1e1033"]);
const DARK = ramp(["#25252b", "#3a2652", "#77295f", "#bd3f4b", "#ec7a35", "#fabf62", "#fff6d5"]);

/** 256 pixels, from the lowest value to the highest. */
export const palette = () => (dark.matches ? DARK : LIGHT);

function ramp(stops) {
  const context = h("canvas", { width: 256, height: 1 }).getContext("2d");
  context.fillStyle = context.createLinearGradient(0, 0, 256, 0);
  stops.forEach((colour, n) => context.fillStyle.addColorStop(n / (stops.length - 1), colour));
  context.fillRect(0, 0, 256, 1);
  return new Uint32Array(context.getImageData(0, 0, 256, 1).data.buffer);
}

/** {name, share: from a value to 0…1, ticks: the words at even steps along the colour bar}. */
export function scaleFor({ view, key_length, eviction_bounds }, tile) {
  if (view !== "history") return weightScale(key_length);
  let [low, high] = [Infinity, -Infinity];
  tile.forEach((value) => ([low, high] = [Math.min(low, value), Math.max(high, value)]));
  const unit = Math.min(1, ...eviction_bounds.filter(Boolean)); // a converted model's keys can die well below 1
  return low < high ? historyScale(low, high, unit) : historyScale(0, 1, 1);
}

/** Logarithmic, and deep enough to show weight spread evenly. It depends on the length alone, so maps compare. */
function weightScale(length) {
  const decades = Math.max(3, Math.ceil(Math.log10(length)));
  const ticks = Array.from({ length: decades + 1 }, (_, n) => (n < decades ? `10⁻${POWERS[decades - n]}` : "1"));
  return { name: "weight", ticks, share: (value) => clamp(1 + Math.log10(value) / decades, 0, 1) };
}

/** Linear up to `unit` and logarithmic beyond: selective history runs into the thousands, and dilution's is signed. */
function historyScale(low, high, unit) {
  const [from, span] = [Math.asinh(low / unit), Math.asinh(high / unit) - Math.asinh(low / unit)];
  const ticks = [0, 0.5, 1].map((share) => precise(unit * Math.sinh(from + share * span)));
  return { name: "history", ticks, share: (value) => clamp((Math.asinh(value / unit) - from) / span, 0, 1) };
}
