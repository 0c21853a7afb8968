// Asks the server for its models, and shows the view that the address names. A view is built when first shown.

import { get } from "./api.js";
import { bags } from "./bags.js";
import { h } from "./dom.js";
import { generate } from "./generate.js";
import { map } from "./map.js";
import { translate } from "./translate.js";

const VIEWS = { generate, map, translate, bags };
const main = document.querySelector("main");
const sections = new Map();

function show(models) {
  const modelsOf = (name) => models.filter((model) => VIEWS[name].kinds.includes(model.kind));
  const names = Object.keys(VIEWS);
  const named = names.find((name) => location.hash === `#${name}`);
  const name = named ?? names.find((name) => modelsOf(name).length) ?? names[0];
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

try {
  const { models, version, device } = await get("info");
  document.querySelector("#server").textContent = `version ${version} on ${device}`;
  addEventListener("hashchange", () => show(models));
  show(models);
} catch (error) {
  main.append(h("p", { class: "card notice error", role: "alert" }, error.message));
}
