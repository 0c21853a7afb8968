// The prompt and the new text, a span a token. Of a long prompt only the end is laid out, until more is asked for.

import { button } from "./controls.js";
import { eachFrame, h, onSteps, svg } from "./dom.js";
import { clamp, count, label, percent, whole } from "./format.js";

const PAGE = 1500; // tokens
const THREADS = 5;

export class Transcript {
  texts = []; // by position
  ids = [];
  promptLength = 0;
  touched = false; // whether the user has chosen a token of this text
  #attention = new Map();
  #spans = new Map();
  #first = 0; // the earliest position laid out
  #selected;
  #pinned; // selected again when the pointer leaves the text
  #lit = [];
  #onselect;

  #earlier = button("", () => this.#unfold(), { class: "earlier", hidden: true });
  #text = h("p", { class: "tokens", dir: "auto" });
  #threads = svg("svg", { class: "threads", "aria-hidden": "true" });
  #spoken = h("p", { class: "unseen", "aria-live": "polite" });
  element = h(
    "div",
    { class: "card transcript", tabindex: 0, role: "application", "aria-label": "Text. Arrow keys choose a token." },
    h("div", {}, this.#earlier, this.#text, this.#threads, this.#spoken),
  );

  constructor(onselect) {
    this.#onselect = onselect;
    const positionOf = ({ target }) => target.matches(".new") && Number(target.dataset.position);
    this.#text.addEventListener("pointerover", (event) => this.#choose(positionOf(event)));
    this.#text.addEventListener("click", (event) => (this.#pinned = positionOf(event)));
    this.#text.addEventListener("mouseleave", () => this.#choose(this.#pinned));
    onSteps(this.element, (by) => this.#step(by));
    new ResizeObserver(() => this.#drawThreads()).observe(this.#text);
  }

  reset(prompt) {
    this.texts = prompt.map((token) => token.text);
    this.ids = prompt.map((token) => token.id);
    this.promptLength = this.#first = prompt.length;
    this.touched = false;
    this.#selected = this.#pinned = undefined;
    this.#attention.clear();
    this.#spans.clear();
    this.#text.replaceChildren();
    this.#threads.replaceChildren();
    this.#unfold();
    this.#follow();
  }

  add({ id, text, attention }) {
    this.ids.push(id);
    const position = this.texts.push(text) - 1;
    this.#attention.set(position, attention);
    this.#text.append(this.#span(position));
    this.#follow();
  }

  get written() {
    return this.#attention.size;
  }

  /** What the new token at `position` attended to, the heaviest first. */
  sources(position) {
    const { positions, weights } = this.#attention.get(position);
    return positions.map((position, n) => ({ position, weight: weights[n] }));
  }

  select(position) {
    for (const span of this.#lit) span.style.removeProperty("--heat");
    this.#spans.get(this.#selected)?.classList.remove("selected");
    this.#selected = position;
    this.#spans.get(position).classList.add("selected");
    this.#lit = this.#visibleSources().map(({ span, heat }) => (span.style.setProperty("--heat", heat), span));
    this.#drawThreads();
    this.#onselect(position);
  }

  /** `fading(position)` says how far a token is forgotten, from 0 to 1. */
  fade(fading) {
    for (const [position, span] of this.#spans) {
      span.style.setProperty("--faded", fading(position));
    }
  }

  #choose(position) {
    if (!position) return;
    this.touched = true;
    this.select(position);
  }

  #step(by) {
    if (!this.written) return;
    const position = clamp((this.#selected ?? this.promptLength - 1) + by, this.promptLength, this.texts.length - 1);
    this.#choose((this.#pinned = position));
    this.#spans.get(position).scrollIntoView({ block: "nearest" });
    const say = (source) =>
      `${source.position || this.texts[0] ? label(this.texts[source.position]) : "start"} ${percent(source.weight)}`;
    this.#spoken.textContent = `${label(this.texts[position])}: ${this.sources(position).slice(0, 3).map(say).join(", ")}`;
  }

  #span(position) {
    const text = this.texts[position];
    const kind = position >= this.promptLength ? "new" : position === 0 && !text && "start";
    const span = h("span", { class: kind, "data-position": position, "data-break": text === "\n" }, text);
    this.#spans.set(position, span);
    return span;
  }

  #unfold() {
    const stop = this.#first;
    this.#first = Math.max(0, stop - PAGE);
    this.#text.prepend(...Array.from({ length: stop - this.#first }, (_, n) => this.#span(this.#first + n)));
    this.#earlier.hidden = !this.#first;
    this.#earlier.textContent = `Show ${whole(Math.min(PAGE, this.#first))} of ${count(this.#first, "earlier token")}`;
    if (this.#selected) this.select(this.#selected);
  }

  #follow = eachFrame(() => {
    if (!this.touched) this.element.scrollTop = this.element.scrollHeight;
  });

  /** The start token often takes most of the weight, so heat is measured against the heaviest of the others. */
  #visibleSources() {
    const sources = this.sources(this.#selected);
    const full = sources.find((source) => source.position > 0)?.weight || 1;
    return sources
      .filter((source) => this.#spans.has(source.position))
      .map(({ position, weight }) => ({ position, span: this.#spans.get(position), heat: Math.min(1, weight / full) }));
  }

  /** Curves to the heaviest tokens, leaving out the neighbours, which need no pointing at. */
  #drawThreads() {
    if (!this.#selected) return;
    const origin = this.#threads.getBoundingClientRect();
    const top = (span) => {
      const box = span.getClientRects()[0] ?? origin;
      return { x: box.left + box.width / 2 - origin.left, y: box.top - origin.top, height: box.height };
    };
    const from = top(this.#spans.get(this.#selected));
    const thread = ({ span, heat }) => {
      const to = top(span);
      const sameLine = Math.abs(to.y - from.y) < from.height / 2;
      const y = sameLine ? to.y : to.y + to.height;
      const bend = sameLine ? from.y - 14 : (from.y + y) / 2;
      return svg("path", { d: `M${from.x},${from.y} C${from.x},${bend} ${to.x},${bend} ${to.x},${y}`, "--heat": heat });
    };
    const far = this.#visibleSources().filter(({ position }) => position > 0 && position < this.#selected - 3);
    this.#threads.replaceChildren(...far.slice(0, THREADS).map(thread));
  }
}
