// Where a text is typed, pasted, dropped or opened. A long one stays out of the text area, which would crawl.

import { button, fileButton } from "./controls.js";
import { h, onDrop } from "./dom.js";
import { count } from "./format.js";

const LONG = 20_000; // characters
const MAX_BYTES = 32 * 2 ** 20;

export class Editor {
  #area;
  #held = h("div", { class: "held", hidden: true });
  #long;
  #swapped;

  /** `submit` is called on Ctrl+Enter, and `swapped` when a text is opened or closed. Faults show in `status`. */
  constructor({ name, text, rows, status, submit, swapped = submit }) {
    this.#swapped = swapped;
    this.#area = h("textarea", { "aria-label": name, rows, spellcheck: "false", dir: "auto" }, text);
    this.element = h("div", { class: "editor" }, this.#area, this.#held);

    const open = async ([file]) => {
      await status.run(`Opening ${file.name}…`, async () => this.set(await read(file), file.name));
      if (!status.failed) swapped();
    };
    this.openButton = fileButton("Open a text file…", {}, open);
    onDrop(this.element, open);

    this.#area.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit();
    });
    this.#area.addEventListener("paste", (event) => {
      const pasted = event.clipboardData.getData("text");
      if (pasted.length <= LONG) return;
      event.preventDefault();
      const { value, selectionStart, selectionEnd } = this.#area;
      this.set(value.slice(0, selectionStart) + pasted + value.slice(selectionEnd), "Pasted text");
      swapped();
    });
  }

  get text() {
    return this.#long ?? this.#area.value;
  }

  set(text, name) {
    text = text.replace(/\r\n?/g, "\n");
    const long = text.length > LONG;
    this.#long = long ? text : undefined;
    this.#area.hidden = long;
    this.#held.hidden = !long;
    if (!long) return void (this.#area.value = text);
    const close = () => {
      this.set(this.#area.value);
      this.#area.focus();
      this.#swapped();
    };
    this.#held.replaceChildren(
      h("p", {}, h("b", {}, name), h("span", {}, count(text.length, "character")), button("Close", close)),
      h("p", { class: "opening" }, text.slice(0, 600)),
    );
  }
}

async function read(file) {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over ${MAX_BYTES / 2 ** 20} MiB. Open a part of it.`);
  const bytes = await file.arrayBuffer();
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${file.name} is not UTF-8 text. Save it as UTF-8, and open it again.`);
  }
}
