// The chart of management calls against their budget.

import { svg } from "./dom.js";

const SECONDS = 180;
const [LEFT, TOP, WIDTH, HEIGHT] = [28, 14, 440, 80];

/**
 * @param {Budget} budget
 * @param {number} nowMs
 */
export function chart({ calls, limit }, nowMs) {
  const now = Math.floor(nowMs / 1000);
  const recent = Object.entries(calls).filter(([second]) => now - Number(second) < SECONDS);
  const most = Math.max(1, limit, ...recent.map(([, count]) => count));
  const y = (/** @type {number} */ count) => TOP + HEIGHT * (1 - count / most);
  const step = WIDTH / SECONDS;
  const bars = recent.map(([second, count]) => {
    const x = LEFT + WIDTH - (Math.max(0, now - Number(second)) + 1) * step;
    return svg("rect", { x, y: y(count), width: step * 0.8, height: y(0) - y(count) }, svg("title", {}, `${count}`));
  });
  const line = (/** @type {number} */ count, /** @type {string} */ kind) => [
    svg("line", { x1: LEFT, x2: LEFT + WIDTH, y1: y(count), y2: y(count), class: kind }),
    svg("text", { x: LEFT - 6, y: y(count) + 4, "text-anchor": "end" }, `${count}`),
  ];
  const ticks = ["3 min ago", "2 min", "1 min", "now"].map((label, place) => {
    const anchor = ["start", "middle", "middle", "end"][place];
    return svg("text", { x: LEFT + (WIDTH * place) / 3, y: y(0) + 16, "text-anchor": anchor }, label);
  });
  const budget = svg("text", { x: LEFT + 4, y: y(limit) - 4, class: "bad" }, "budget");
  const size = { class: "chart", viewBox: `0 0 ${LEFT + WIDTH + 2} ${TOP + HEIGHT + 20}`, role: "img" };
  return svg("svg", size, ...line(0, ""), ...bars, ...line(limit, "limit"), budget, ...ticks);
}
