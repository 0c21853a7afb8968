// The Bags view: draw or drop digits, and see the weight that the classifier gives each.

import { post } from "./api.js";
import { button, field, fileButton, meter, modelOptions, select } from "./controls.js";
import { h, onDrop, onKeys } from "./dom.js";
import { BAG } from "./examples.js";
import { count, percent } from "./format.js";
import { Pad, penned } from "./pad.js";
import { Status } from "./status.js";

const DIGITS = [...Array(10).keys()];

export const bags = {
  title: "Find the largest digit",
  summary: "The model learned only each bag’s answer, never which image held it. Its attention shows where it looks.",
  kinds: ["bag classifier"],
  shipped: "bags",
  create,
};

function create(models) {
  let items = []; // {url, element, weight: its place in the element}
  const status = new Status();
  const model = select(modelOptions(models), classify);
  const pad = new Pad();
  const shelf = h("ul", { class: "bag", tabindex: -1, "aria-label": "The bag" });
  const verdict = h("div", { class: "verdict" });

  function add(images) {
    for (const { url, name } of images) {
      const weight = h("div");
      const remove = button("×", () => keep((other) => other !== item), { "aria-label": `Remove ${name}` });
      const item = { url, name, weight, element: h("li", {}, h("img", { src: url, alt: name }), weight, remove) };
      items.push(item);
      shelf.append(item.element);
    }
    classify();
  }

  function keep(wanted) {
    if (shelf.contains(document.activeElement)) shelf.focus();
    items = items.filter(wanted);
    shelf.replaceChildren(...items.map((item) => item.element));
    classify();
  }

  function classify() {
    const bag = [...items];
    status.run("Looking…", async (signal) => {
      try {
        if (!bag.length) return (show(bag), "The bag is empty. Draw a digit, or drop some images.");
        const result = await post("classify-bag", { model: model.value, images: bag.map(({ url }) => url) }, signal);
        show(bag, result);
        return `The model says ${result.label}, from ${count(bag.length, "image")}. Under each is its weight. Drop images here to add them.`;
      } catch (error) {
        if (!signal.aborted) show(bag);
        throw new Error(error.message.replace(/^images\.(\d+)/, (_, index) => bag[index].name));
      }
    });
  }

  function show(bag, result) {
    bag.forEach(({ element, weight }, index) => {
      element.style.setProperty("--heat", result?.weights[index] ?? 0);
      weight.replaceChildren(result ? meter(result.weights[index]) : "");
    });
    verdict.replaceChildren(...describe(result));
  }

  function addDrawing() {
    if (pad.blank) return status.cancel("Draw a digit on the pad first.");
    add([{ url: pad.take(), name: "your drawing" }]);
  }

  const addDigits = (digits) => add(digits.map((digit) => ({ url: penned(digit), name: `a written ${digit}` })));
  const addFiles = (files) => status.run("Opening…", async () => add(await Promise.all(files.map(read))));

  const tools = h(
    "div",
    { class: "card sketch" },
    h("h3", {}, "Draw a digit"),
    pad.element,
    h(
      "div",
      { class: "row" },
      button("Add to the bag", addDrawing, { class: "primary" }),
      button("Erase", () => pad.take()),
    ),
    h("p", { class: "hint" }, "Or have one written for you:"),
    h(
      "div",
      { class: "keypad" },
      DIGITS.map((digit) => button(digit, () => addDigits([digit]), { "aria-label": `Add a ${digit}` })),
    ),
  );
  const contents = h(
    "div",
    { class: "card contents" },
    shelf,
    status.element,
    verdict,
    h(
      "div",
      { class: "toolbar" },
      field("Model", model),
      h(
        "div",
        { class: "actions" },
        button("Empty the bag", () => keep(() => false)),
        fileButton("Open images…", { accept: "image/*", multiple: true }, addFiles),
      ),
    ),
  );
  const workbench = h("div", { class: "workbench" }, contents, tools);
  onKeys(tools, Object.fromEntries(DIGITS.map((digit) => [digit, () => addDigits([digit])])));
  onDrop(workbench, addFiles);
  addDigits(BAG);
  return workbench;
}

function describe(result) {
  const column = (digit) => {
    const share = result?.probabilities[digit] ?? 0;
    const figure = h("small", {}, share >= 0.01 && percent(share));
    return h("li", { "--share": share, class: digit === result?.label && "likeliest" }, figure, h("i"), digit);
  };
  return [
    h("div", {}, h("h3", {}, "Largest digit"), h("strong", {}, result?.label ?? "–")),
    h("div", {}, h("h3", {}, "Probability of each answer"), h("ol", {}, DIGITS.map(column))),
  ];
}

const read = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ url: reader.result, name: file.name });
    reader.onerror = () => reject(new Error(`${file.name} can’t be read.`));
    reader.readAsDataURL(file);
  });
