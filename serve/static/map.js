// The Map view: one text, and a panel for each of one or two models. The panels share a camera.

import { Camera } from "./camera.js";
import { button, field, modelOptions, segments, select } from "./controls.js";
import { h } from "./dom.js";
import { Editor } from "./editor.js";
import { PASSAGE, SENTENCES } from "./examples.js";
import { Panel } from "./panel.js";
import { Status } from "./status.js";

const VIEWS = { weights: "Weights", plain: "Plain", history: "History" };
const MEANINGS = {
  weights: "The weights that the model used.",
  plain: "The weights as a plain softmax would give them, without the history.",
  history: "What the history takes off each logit.",
};

export const map = {
  title: "Map its attention",
  summary: "Each row is a token, and shows how it shared its attention among the tokens that it could see.",
  kinds: ["language model", "translator"],
  shipped: "selective",
  create,
};

function create(served) {
  const models = map.kinds.flatMap((kind) => served.filter((model) => model.kind === kind));
  let example = exampleFor(models[0]);
  let text = example;
  let view = "weights";

  const camera = new Camera();
  const status = new Status();
  const editor = new Editor({ name: "Text to map", text, rows: 2, status, submit: show });
  const first = select(modelOptions(models), changeModel);
  const second = select([["", "nothing"], ...modelOptions(models)], show);
  const panels = [new Panel(camera), new Panel(camera)];

  function changeModel() {
    const untouched = editor.text === example;
    example = exampleFor(models[first.selectedIndex]);
    if (untouched) editor.set(example);
    show();
  }

  function show() {
    if (editor.text !== text) camera.reset();
    text = editor.text;
    status.say(MEANINGS[view], "done");
    panels[0].show(models[first.selectedIndex], text, view);
    panels[1].show(models[second.selectedIndex - 1], text, view);
  }

  show();
  return [
    h(
      "div",
      { class: "card composer" },
      editor.element,
      h(
        "div",
        { class: "toolbar" },
        field("Model", first),
        models.length > 1 && field("Compare with", second),
        segments("What to show", VIEWS, (chosen) => ((view = chosen), show())),
        h("div", { class: "actions" }, editor.openButton, button("Map", show, { class: "primary" })),
      ),
    ),
    status.element,
    h("div", { class: "panels" }, panels[0].element, panels[1].element),
  ];
}

const exampleFor = ({ pairs }) => (pairs ? (SENTENCES[pairs[0][0]] ?? "") : PASSAGE);
