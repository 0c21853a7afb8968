// The Translate view: a translation as you type, and under it the alignment of each sentence.

import { alignment } from "./alignment.js";
import { post } from "./api.js";
import { button, field, select } from "./controls.js";
import { afterPause, h } from "./dom.js";
import { Editor } from "./editor.js";
import { SENTENCES } from "./examples.js";
import { count, whole } from "./format.js";
import { Status } from "./status.js";

const SOURCES = 6; // positions asked for with each target token
const PAGE = 10; // sentences
const LANGUAGES = new Intl.DisplayNames("en", { type: "language" });

export const translate = {
  title: "Follow a translation",
  summary: "Each thread joins a translated token to a source token that it attended to.",
  kinds: ["translator"],
  shipped: "en-fr",
  create,
};

function create(models) {
  const routes = models.flatMap(({ name, pairs }) =>
    pairs.map(([source, target]) => ({ model: name, source, target })),
  );
  const status = new Status();
  const direction = select(routes.map(describe), turn);
  const swap = button("⇄ Swap", () => ((direction.value = reverse()), turn()));
  let route = routes[0];
  const editor = new Editor({ name: "Text to translate", text: example(route), rows: 3, status, submit: start });
  const output = h("output", { "aria-label": "Translation", dir: "auto" });
  const sentences = h("div", { class: "sentences" });

  const reverse = () => routes.findIndex(({ source, target }) => source === route.target && target === route.source);

  /** The text follows the direction: the translation if that is in the new language, or else a fresh example. */
  function turn() {
    const before = route;
    route = routes[direction.value];
    if (route.source === before.target && output.value) editor.set(output.value, "The translation");
    else if (editor.text === example(before)) editor.set(example(route));
    start();
  }

  function start() {
    swap.disabled = reverse() < 0;
    status.run("Translating…", async (signal) => {
      const q = editor.text;
      const answer = q.trim() && (await post("translate", { ...route, q, attention: SOURCES }, signal));
      output.value = answer.translatedText ?? "";
      output.lang = route.target;
      sentences.replaceChildren();
      if (!answer) return "Type a sentence to translate.";
      list(answer.attention);
      return `${count(answer.attention.length, "sentence")}. Point at a token, or use the arrow keys, for its weights.`;
    });
  }

  function list(waiting) {
    sentences.append(...waiting.slice(0, PAGE).map(alignment));
    const rest = waiting.slice(PAGE);
    const more = button(`Show more (${whole(rest.length)} left)`, () => (more.remove(), list(rest)));
    if (rest.length) sentences.append(more);
  }

  editor.element.addEventListener("input", afterPause(300, start));
  start();
  return [
    h(
      "div",
      { class: "card composer" },
      h("div", { class: "facing" }, editor.element, output),
      h(
        "div",
        { class: "toolbar" },
        field("Direction", direction),
        swap,
        h("div", { class: "actions" }, editor.openButton),
      ),
    ),
    status.element,
    sentences,
  ];
}

const example = ({ source }) => SENTENCES[source] ?? "";

function describe({ model, source, target }, index) {
  const words = `${nameOf(source)} → ${nameOf(target)}`;
  return [index, model === `${source}-${target}` ? words : `${words} (${model})`];
}

function nameOf(code) {
  try {
    return LANGUAGES.of(code);
  } catch {
    return code; // models have codes of their own, such as cmn_Hans
  }
}
