// Digits on paper: a pad to draw them on, and a hand that writes them. Both give PNG data URLs.

import { h } from "./dom.js";

const PIXELS = 400; // a side; strokes are in hundredths of it

const STROKES = [
  "M52 18C32 17 26 50 30 68C35 88 62 86 69 62C75 40 70 19 50 20",
  "M56 18C53 40 49 62 46 82",
  "M31 33C35 14 66 13 65 36C64 54 42 68 29 79C44 76 60 77 74 78",
  "M32 24C50 12 72 20 62 37C58 44 51 47 45 48C76 46 76 80 48 82C40 83 33 80 29 75",
  "M38 18C35 34 31 46 27 56C42 57 58 55 73 53M63 20C62 42 60 62 58 83",
  "M71 19L39 21L34 47C54 38 72 50 67 67C62 85 40 85 29 75",
  "M61 17C42 28 29 52 33 70C38 89 68 83 68 63C68 47 42 47 34 66",
  "M27 23C42 22 58 21 72 21C61 40 51 60 44 83",
  "M65 26C58 11 31 19 35 34C39 48 66 52 66 69C65 87 32 87 33 69C34 54 60 46 65 26",
  "M66 27C56 11 29 22 32 40C36 56 60 50 66 27C65 46 62 64 58 84",
];

function paper(canvas) {
  canvas.width = canvas.height = PIXELS; // which also resets the context
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, PIXELS, PIXELS);
  context.scale(PIXELS / 100, PIXELS / 100);
  return Object.assign(context, { strokeStyle: "#1f1c19", lineWidth: 7, lineCap: "round", lineJoin: "round" });
}

/** A digit with a slant of its own each time. */
export function penned(digit) {
  const context = paper(h("canvas"));
  const slant = (Math.random() - 0.5) * 0.2;
  context.transform(1, 0, slant, 1, -50 * slant, 0);
  context.stroke(new Path2D(STROKES[digit]));
  return context.canvas.toDataURL();
}

export class Pad {
  element = h("canvas", { class: "pad", role: "img", "aria-label": "Drawing pad" });
  blank = true;
  #context = paper(this.element);
  #pen; // where it last touched

  constructor() {
    this.element.addEventListener("pointerdown", (event) => {
      this.element.setPointerCapture(event.pointerId);
      this.#pen = undefined;
      this.#drawTo(event);
    });
    this.element.addEventListener("pointermove", (event) => {
      if (this.element.hasPointerCapture(event.pointerId)) this.#drawTo(event);
    });
  }

  /** The drawing, which leaves the pad clean. */
  take() {
    const url = this.element.toDataURL();
    paper(this.element);
    this.blank = true;
    return url;
  }

  #drawTo({ offsetX, offsetY }) {
    const point = [offsetX, offsetY].map((offset) => (100 * offset) / this.element.clientWidth);
    this.#context.beginPath();
    this.#context.moveTo(...(this.#pen ?? point));
    this.#context.lineTo(...point);
    this.#context.stroke();
    this.#pen = point;
    this.blank = false;
  }
}
