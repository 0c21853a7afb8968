// The Generate view: text streams in, and each new token shows what it attended to.

import { post, stream } from "./api.js";
import { describe, farSighted, LIT } from "./attended.js";
import { button, composer, modelOptions, select } from "./controls.js";
import { h } from "./dom.js";
import { Editor } from "./editor.js";
import { EXAMPLE_SEED, PROMPT } from "./examples.js";
import { count, whole } from "./format.js";
import { Memory } from "./memory.js";
import { Status } from "./status.js";
import { Transcript } from "./transcript.js";

export const generate = {
  title: "Watch it write",
  summary: "Point at a new token to see what the model attended to when it chose it. Click to pin it.",
  kinds: ["language model"],
  shipped: "selective",
  create,
};

function create(models) {
  const status = new Status();
  const editor = new Editor({ name: "Prompt", text: PROMPT, rows: 3, status, submit: () => start() });
  const model = select(modelOptions(models), () => start());
  const length = h("input", { type: "number", min: 1, max: 2048, value: 80, required: true });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0.8, required: true });
  const stop = button("Stop", halt, { class: "while-busy" });
  const transcript = new Transcript(inspect);
  const memory = new Memory((fading) => transcript.fade(fading));
  const attended = h("div", { class: "attended" });
  let writing = false;

  function inspect(position) {
    attended.replaceChildren(...describe(transcript, position));
    memory.moveTo(position - 1); // the query that chose the token is the one before it
  }

  /** What has been written so far can be explored like a finished text. */
  function halt() {
    if (writing && transcript.written) status.run("Stopped.", (signal) => finish("Stopped.", signal));
    else status.cancel("Stopped.");
  }

  function start(seed) {
    if (!form.reportValidity()) return;
    writing = false;
    const served = models[model.selectedIndex];
    const prompt = { model: served.name, inputs: editor.text };
    const sampling = { temperature: temperature.valueAsNumber, do_sample: true, top_p: 0.95, seed };
    const parameters = { ...sampling, max_new_tokens: length.valueAsNumber, attention: LIT };

    status.run("Reading the prompt…", async (signal) => {
      if (!prompt.inputs) throw new Error("Write a few words for the model to continue.");
      const tokens = await post("tokenize", prompt, signal);
      status.say(`Reading ${count(tokens.length, "token")}…`);
      memory.reset(served);
      attended.replaceChildren(...describe());
      transcript.reset(tokens);
      writing = true;
      return finish(await write({ ...prompt, parameters }, signal), signal);
    });
  }

  async function finish(summary, signal) {
    writing = false;
    if (!transcript.touched) transcript.select(farSighted(transcript));
    status.say(`${summary} Finding what it forgot…`);
    await memory.load(transcript.ids, signal);
    return summary;
  }

  async function write(body, signal) {
    const began = performance.now();
    for await (const { token } of stream("generate_stream", body, signal)) {
      if (!transcript.written) status.say("Writing…");
      transcript.add(token);
    }
    const seconds = ((performance.now() - began) / 1000).toFixed(1);
    return `Read ${count(transcript.promptLength, "token")} and wrote ${whole(transcript.written)} in ${seconds} s.`;
  }

  const actions = [stop, editor.openButton, h("button", { class: "primary" }, "Generate")];
  const form = composer(editor, { Model: model, Tokens: length, Temperature: temperature }, actions, start);
  attended.append(...describe());
  start(EXAMPLE_SEED);
  return [
    form,
    status.element,
    h("div", { class: "reading" }, transcript.element, h("aside", {}, attended, memory.element)),
  ];
}
