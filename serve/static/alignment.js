// One sentence above its translation, joined by threads as thick as the attention between their tokens.

import { h, onKeys, onSteps, svg } from "./dom.js";
import { clamp, label, percent } from "./format.js";

const FAINTEST = 0.03; // of the weights that are drawn
const HEIGHT = 100; // of the threads, in their own units

export function alignment({ source_tokens, target_tokens, attention }) {
  const rows = [source_tokens, target_tokens].map((tokens) => tokens.map(tokenSpan));
  const links = attention
    .flatMap(({ positions, weights }, target) =>
      positions.map((source, n) => ({ ends: [source, target], weight: weights[n] })),
    )
    .filter(({ weight }) => weight >= FAINTEST)
    .map((link) => ({ ...link, path: svg("path", { "--weight": link.weight }) }));
  const paths = links.map((link) => link.path);
  const threads = svg("svg", { height: HEIGHT, "aria-hidden": "true" }, paths);
  const spoken = h("p", { class: "unseen", "aria-live": "polite" });
  const drawing = h("div", {}, h("p", {}, rows[0]), threads, h("p", {}, rows[1]));
  const element = h(
    "div",
    {
      class: "card alignment",
      tabindex: 0,
      role: "application",
      "aria-label": "Alignment. Arrow keys choose a token.",
    },
    [drawing, spoken],
  );
  let chosen = { side: 1, index: -1 };

  function layOut() {
    const centres = rows.map((row) => row.map((span) => span.offsetLeft + span.offsetWidth / 2));
    for (const { ends, path } of links) {
      const [top, bottom] = ends.map((index, side) => centres[side][index]);
      path.setAttribute("d", `M${top},0 C${top},${HEIGHT / 2} ${bottom},${HEIGHT / 2} ${bottom},${HEIGHT}`);
    }
  }

  function clear() {
    element.classList.remove("choosing");
    for (const path of paths) path.classList.remove("lit");
    for (const span of rows.flat()) {
      span.classList.remove("selected");
      span.style.removeProperty("--heat");
      delete span.dataset.weight;
    }
  }

  /** Side 0 is the source, and 1 the translation. Returns the tokens that light up on the other side. */
  function choose(side, index) {
    clear();
    chosen = { side, index };
    element.classList.add("choosing");
    rows[side][index].classList.add("selected");
    const touching = links.filter(({ ends }) => ends[side] === index);
    return touching.map(({ ends, weight, path }) => {
      const other = rows[1 - side][ends[1 - side]];
      path.classList.add("lit");
      other.style.setProperty("--heat", weight);
      other.dataset.weight = percent(weight);
      return other;
    });
  }

  function step(side, by) {
    const index = clamp(chosen.index + by, 0, rows[side].length - 1);
    const lit = choose(side, index).map((span) => `${span.textContent} ${span.dataset.weight}`);
    rows[side][index].scrollIntoView({ block: "nearest", inline: "nearest" });
    spoken.textContent = `${rows[side][index].textContent}: ${lit.join(", ")}`;
  }

  rows.forEach((row, side) => row.forEach((span, n) => span.addEventListener("pointerover", () => choose(side, n))));
  element.addEventListener("mouseleave", clear);
  element.addEventListener("blur", clear);
  onSteps(element, (by) => step(chosen.side, by));
  onKeys(element, { ArrowUp: () => step(0, 0), ArrowDown: () => step(1, 0) });
  new ResizeObserver(layOut).observe(drawing);
  return element;
}

const tokenSpan = (token) => h("span", { class: token === "</s>" ? "end" : /^\s/.test(token) && "word" }, label(token));
