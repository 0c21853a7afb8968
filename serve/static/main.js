// Asks the server for its models, and shows the view that the address names. A view is built when first shown.

import { get, useKey } from "./api.js";
import { bags } from "./bags.js";
import { chat } from "./chat.js";
import { field } from "./controls.js";
import { h } from "./dom.js";
import { generate } from "./generate.js";
import { map } from "./map.js";
import { translate } from "./translate.js";

const VIEWS = { generate, chat, map, translate, bags };
const main = document.querySelector("main");
const sections = new Map();

const kindsOf = (model) => [model.kind, model.chat && "chat model"];

function show(models) {
  const modelsOf = (name) => models.filter((model) => kindsOf(model).some((kind) => VIEWS[name].kinds.includes(kind)));
  const names = Object.keys(VIEWS);
  const named = names.find((name) => location.hash === `#${name}`);
  const first = models[0].chat ? "chat" : names.find((name) => modelsOf(name).length);
  const name = named ?? first ?? names[0];
  if (!sections.has(name)) sections.set(name, main.appendChild(build(name, modelsOf(name))));
  for (const [other, section] of sections) section.hidden = other !== name;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
}

function build(name, models) {
  const { title, summary, kinds, shipped, create } = VIEWS[name];
  const missing = [
    `This server has no ${kinds.join(" or ")}. To use this view, start it with `,
    h("code", {}, `heedful serve --model ${shipped}`),
  ];
  return h(
    "section",
    { id: `${name}-view` },
    h("hgroup", {}, h("h2", {}, title), h("p", {}, summary)),
    models.length ? create(models) : h("p", { class: "card notice" }, missing),
  );
}

function askForKey(wrong) {
  const key = h("input", { type: "password", pattern: "[!-~]+", required: true, autocomplete: "off" });
  const submit = (event) => (event.preventDefault(), useKey(key.value), connect(true));
  main.replaceChildren(
    h(
      "form",
      { class: "card notice key", onsubmit: submit },
      h("p", { role: "alert" }, wrong ? "That is not the server’s key." : "This server needs its API key."),
      field("API key", key),
      h("button", { class: "primary" }, "Open"),
    ),
  );
  key.focus();
}

async function connect(keyGiven) {
  try {
    const { models, version, device } = await get("info");
    document.querySelector("#server").textContent = `version ${version} on ${device}`;
    addEventListener("hashchange", () => show(models));
    main.replaceChildren();
    show(models);
  } catch (error) {
    if (error.status === 401) askForKey(keyGiven);
    else main.replaceChildren(h("p", { class: "card notice error", role: "alert" }, error.message));
  }
}

await connect(false);
