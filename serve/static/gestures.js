// Steering a heat map's camera by mouse, touch, keys and buttons.

import { button } from "./controls.js";
import { onKeys } from "./dom.js";
import { clamp } from "./format.js";

const FEWEST = 8; // tokens in view
const READABLE = 32;
const SNAP = 12; // pixels
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Listens on the heat map, and returns its zoom buttons. */
export function steer(heatmap, camera) {
  const { canvas } = heatmap;
  const pointers = new Map(); // that are down, by id
  const shareOf = (pixels) => (pixels / heatmap.plot.side) * camera.size;

  function pointAt({ offsetX, offsetY }) {
    const [x, y] = [shareOf(offsetX - heatmap.plot.left), shareOf(offsetY - heatmap.plot.top)];
    const inside = Math.min(x, y) >= 0 && Math.max(x, y) < camera.size;
    return inside ? { x: camera.x + x, y: camera.y + y } : undefined;
  }

  /** In a book a pixel is hundreds of tokens, so a zoom near the diagonal, or into the void above it, stays on it. */
  function zoom(factor, { x, y } = camera.cursor ?? camera.centre) {
    if (!heatmap.text) return;
    const onDiagonal = heatmap.text.kind === "language model" && x > y - shareOf(SNAP);
    const anchor = onDiagonal ? { x: (x + y) / 2, y: (x + y) / 2 } : { x, y };
    camera.zoom(Math.max(camera.size / factor, FEWEST / heatmap.length), anchor);
  }

  function arrow([x, y], { shiftKey }) {
    if (!heatmap.text) return;
    if (shiftKey) return (camera.point(undefined), camera.pan((x * camera.size) / 4, (y * camera.size) / 4));
    const { length, pooling, text } = heatmap;
    const from = camera.cursor ?? camera.centre;
    const moved = (share, by, most) => (clamp(Math.floor(share * length) + by * pooling, 0, most - 1) + 0.5) / length;
    camera.point({ x: moved(from.x, x, text.key_length), y: moved(from.y, y, text.query_length) });
    camera.reveal(camera.cursor, 0.5 / length);
  }

  function drag(event) {
    const before = pointers.get(event.pointerId);
    pointers.set(event.pointerId, event);
    const pulled = (axis) => shareOf(before[axis] - event[axis]) / pointers.size;
    camera.pan(pulled("clientX"), pulled("clientY"));
    const other = [...pointers.values()].find(({ pointerId }) => pointerId !== event.pointerId);
    const apart = ({ clientX, clientY }) => Math.hypot(clientX - other.clientX, clientY - other.clientY) || 1;
    if (other) zoom(apart(event) / apart(before), camera.centre);
  }

  function wheel(event) {
    const point = pointAt(event);
    if (!point || (event.deltaY > 0 && camera.size === 1 && !event.ctrlKey)) return; // the page scrolls on
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
    zoom(2 ** (-pixels / (event.ctrlKey ? 50 : 160)), point); // a pinch on a trackpad comes with Ctrl, in small steps
    camera.point(pointAt(event));
  }

  const listeners = {
    pointerdown(event) {
      canvas.setPointerCapture(event.pointerId);
      pointers.set(event.pointerId, event);
      camera.point(pointAt(event));
    },
    pointermove: (event) => (pointers.has(event.pointerId) ? drag(event) : camera.point(pointAt(event))),
    lostpointercapture: (event) => pointers.delete(event.pointerId),
    mouseleave: () => camera.point(undefined),
    blur: () => camera.point(undefined),
    dblclick: (event) => zoom(4, pointAt(event)),
    wheel,
  };
  for (const [name, listener] of Object.entries(listeners)) canvas.addEventListener(name, listener, { passive: false });
  camera.watch(() => canvas.classList.toggle("zoomed", camera.size < 1));

  const [closer, further, all] = [() => zoom(2), () => zoom(1 / 2), () => camera.reset()];
  const tokens = () => heatmap.text && zoom(Math.max(1, (camera.size * heatmap.length) / READABLE));
  const arrows = Object.entries(ARROWS).map(([key, way]) => [key, (event) => arrow(way, event)]);
  onKeys(canvas, { ...Object.fromEntries(arrows), "+": closer, "=": closer, "-": further, 0: all, Enter: tokens });
  return [
    button("−", further, { "aria-label": "Zoom out" }),
    button("+", closer, { "aria-label": "Zoom in" }),
    button("Whole text", all),
    button("Single tokens", tokens),
  ];
}
