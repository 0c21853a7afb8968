// What a new token of a transcript attended to, as a list.

import { meter } from "./controls.js";
import { h } from "./dom.js";
import { label, quote, whole } from "./format.js";

export const LIT = 32; // positions asked for with each token
const LISTED = 6;
const FAR = 30; // tokens

/** The heaviest positions of the token at `position`, each in its context, since it may be pages away. */
export function describe(transcript, position) {
  if (!transcript) return [h("h3", {}, "Attention"), h("p", { class: "hint" }, "Point at a new token.")];
  const sources = transcript.sources(position).slice(0, LISTED);
  const row = ({ position, weight }) =>
    h(
      "li",
      { title: `Position ${whole(position)}` },
      position || transcript.texts[0] ? quote(transcript.texts, position) : h("span", { class: "hint" }, "the start token"),
      meter(weight, sources[0].weight),
    );
  return [
    h("h3", {}, h("q", {}, label(transcript.texts[position])), " attended to"),
    h("ol", {}, sources.map(row)),
    h("p", { class: "hint" }, "Weights are means over layers and heads."),
  ];
}

/** The new word that put the most weight on words far behind it: the best one to show first. */
export function farSighted(transcript) {
  const isWord = (position) => /\p{L}{3}/u.test(transcript.texts[position]);
  let best = { position: transcript.promptLength, weight: 0 };
  for (let position = transcript.promptLength; position < transcript.texts.length; position++) {
    const far = transcript.sources(position).filter((source) => source.position < position - FAR);
    const weight = far.reduce((sum, source) => sum + source.weight * isWord(source.position), 0);
    if (isWord(position) && weight > best.weight) best = { position, weight };
  }
  return best.position;
}
