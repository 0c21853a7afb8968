// Numbers and tokens as people read them.

import { h } from "./dom.js";

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const PRECISE = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const CONTEXT = 12; // tokens on each side of a quoted one

export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

export const whole = (number) => NUMBER.format(number);

export const count = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export const precise = (value) => (value && Math.abs(value) < 1e-4 ? value.toExponential(1) : PRECISE.format(value));

export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(100 * share).toFixed(share > 0 && share < 0.0995 ? 1 : 0)}%`;
}

const oneLine = (text) => text.replace(/\r?\n/g, "↵");

/** A token alone, where white space would be invisible. */
export const label = (token) => oneLine(token).trim() || (token ? "␣" : "·");

/** The token at `position`, marked among its neighbours. */
export function quote(tokens, position) {
  const join = (start, stop) => oneLine(tokens.slice(Math.max(start, 0), stop).join(""));
  const [, space, token] = tokens[position].match(/^( ?)(.*)$/s);
  return h(
    "span",
    { class: "quote" },
    h("span", {}, join(position - CONTEXT, position) + space),
    h("mark", {}, label(token || space)),
    h("span", {}, join(position + 1, position + 1 + CONTEXT)),
  );
}
