// Labelled controls, all built on the browser's own, so that keyboards and screen readers know them.

import { h } from "./dom.js";
import { percent } from "./format.js";

let groups = 0;

export const button = (words, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, words);

export const field = (words, control) => h("label", { class: "field" }, h("span", {}, words), control);

/** An editor above a toolbar. `fields` maps words to controls. */
export function composer(editor, fields, actions, submit) {
  const controls = Object.entries(fields).map(([words, control]) => field(words, control));
  const toolbar = h("div", { class: "toolbar" }, controls, h("div", { class: "actions" }, actions));
  const onsubmit = (event) => (event.preventDefault(), submit());
  return h("form", { class: "card composer", onsubmit }, editor.element, toolbar);
}

/** `options` are [value, words] pairs. */
export function select(options, onchange, chosen = options[0][0]) {
  const option = ([value, words]) => h("option", { value, selected: value === chosen }, words);
  return h("select", { onchange }, options.map(option));
}

export const modelOptions = (models) => models.map(({ name }) => [name, name]);

/** Makes the members of one radio group: `radio(content, onchoose, attributes of the input)`. */
export function radioGroup() {
  const name = `group-${groups++}`;
  return (content, onchange, attributes) =>
    h("label", { class: "radio" }, h("input", { type: "radio", name, onchange, ...attributes }), content);
}

/** A row of joined buttons, of which the first is chosen. `options` maps each value to its words. */
export function segments(words, options, choose) {
  const radio = radioGroup();
  const members = Object.entries(options).map(([value, text], n) => radio(text, () => choose(value), { checked: !n }));
  return h("div", { class: "segments", role: "radiogroup", "aria-label": words }, members);
}

export function fileButton(words, attributes, take) {
  const input = h("input", { type: "file", hidden: true, ...attributes });
  input.addEventListener("change", () => {
    if (input.files.length) take([...input.files]);
    input.value = ""; // or the same file could not be chosen again
  });
  const choose = button(words, () => input.click());
  return h("span", {}, choose, input);
}

/** A share in figures, beside a bar that is full at `full`. */
export const meter = (share, full = 1) =>
  h("span", { class: "meter" }, h("i", { "--share": Math.min(1, share / full) }), h("span", {}, percent(share)));
