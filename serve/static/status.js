// A line that says what is going on, and owns the work: a new job cancels the one before it.

import { h } from "./dom.js";

export class Status {
  #words = h("span", { role: "status" });
  #clock = h("span", { class: "clock" });
  #job;
  element = h("p", { class: "status" }, this.#words, this.#clock);

  get failed() {
    return this.element.dataset.state === "error";
  }

  /** Awaits `work(signal)`, then shows the words that it returns, or its error. */
  async run(words, work) {
    this.cancel();
    const job = (this.#job = new AbortController());
    const started = performance.now();
    const tick = () => (this.#clock.textContent = `${Math.round((performance.now() - started) / 1000)} s`);
    const timer = setInterval(tick, 1000);
    job.signal.addEventListener("abort", () => clearInterval(timer));
    this.say(words, "busy");
    const [outcome, state] = await work(job.signal).then(
      (result) => [result ?? "", "done"],
      (error) => [error.message, "error"],
    );
    if (this.#job === job) this.cancel(outcome, state);
  }

  /** Hangs up, which stops the work on the server too. */
  cancel(words = "", state = "done") {
    this.#job?.abort();
    this.#job = undefined;
    this.#clock.textContent = "";
    this.say(words, state);
  }

  say(words, state = this.element.dataset.state) {
    this.#words.textContent = words;
    this.element.dataset.state = state;
  }
}
