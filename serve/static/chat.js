// The Chat view: a conversation, and under it the last reply as the model saw it, with what each token attended to.

import { post, stream } from "./api.js";
import { describe, farSighted, LIT } from "./attended.js";
import { button, composer, modelOptions, select } from "./controls.js";
import { h } from "./dom.js";
import { Editor } from "./editor.js";
import { QUESTION } from "./examples.js";
import { count, whole } from "./format.js";
import { Status } from "./status.js";
import { Transcript } from "./transcript.js";

const SHOWN = 2000; // characters of a message

export const chat = {
  title: "Talk to it",
  summary: "Ctrl+Enter sends. Under the chat, point at a token of the last reply to see what it attended to.",
  kinds: ["chat model"],
  shipped: "HuggingFaceTB/SmolLM2-135M-Instruct",
  create,
};

function create(models) {
  const status = new Status();
  const editor = new Editor({ name: "Message", text: QUESTION, rows: 2, status, submit: send, swapped: () => {} });
  const model = select(modelOptions(models));
  const length = h("input", { type: "number", min: 1, max: 8192, value: 256, required: true });
  const temperature = h("input", { type: "number", min: 0, max: 2, step: "any", value: 0.3, required: true });
  const log = h("ol", { class: "conversation", "aria-label": "Conversation" });
  const attended = h("div", { class: "attended" });
  const transcript = new Transcript((position) => attended.replaceChildren(...describe(transcript, position)));
  const reading = h("div", { class: "reading", hidden: true }, transcript.element, h("aside", {}, attended));
  let messages = [];

  function say(message) {
    const shown = message.content.length > SHOWN ? `${message.content.slice(0, SHOWN)}…` : message.content;
    messages.push(message);
    return log.appendChild(h("li", { class: message.role, dir: "auto" }, shown));
  }

  function clear() {
    status.cancel();
    messages = [];
    log.replaceChildren();
    reading.hidden = true;
  }

  /** A message joins the conversation with the reply's first token, so a refused one stays in the box. */
  function send() {
    if (!form.reportValidity()) return;
    const question = { role: "user", content: editor.text };
    const asked = { model: model.value, messages: [...messages, question] };
    const sampling = { temperature: temperature.valueAsNumber, top_p: 0.95, max_tokens: length.valueAsNumber };
    const body = { ...asked, ...sampling, stream: true, attention: LIT };

    status.run("Reading…", async (signal) => {
      if (!question.content.trim()) throw new Error("Write a message first.");
      const { token_strs } = await post("tokenize", { ...asked, return_token_strs: true }, signal);
      const reply = { role: "assistant", content: "" };
      let bubble, ending;
      for await (const { choices } of stream("v1/chat/completions", body, signal)) {
        const [{ delta, attention, finish_reason }] = choices;
        bubble ??= begin(question, reply, token_strs);
        reply.content += delta.content;
        bubble.append(delta.content);
        log.scrollTop = log.scrollHeight;
        transcript.add({ text: delta.content, attention: attention[0] });
        ending = finish_reason === "length" ? ", which is the limit" : "";
      }
      if (!transcript.touched) transcript.select(farSighted(transcript));
      return `Read ${count(transcript.promptLength, "token")} and wrote ${whole(transcript.written)}${ending}.`;
    });
  }

  function begin(question, reply, texts) {
    status.say("Writing…");
    if (editor.text === question.content) editor.set("");
    reading.hidden = false;
    attended.replaceChildren(...describe());
    transcript.reset(texts.map((text) => ({ text })));
    say(question);
    return say(reply);
  }

  const stop = button("Stop", () => status.cancel("Stopped."), { class: "while-busy" });
  const actions = [stop, button("New chat", clear), editor.openButton, h("button", { class: "primary" }, "Send")];
  const form = composer(editor, { Model: model, Tokens: length, Temperature: temperature }, actions, send);
  send();
  return [log, form, status.element, reading];
}
