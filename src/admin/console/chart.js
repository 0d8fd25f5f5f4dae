// The chart of what falls due when.

import * as api from "./api.js";
import * as format from "./format.js";
import { narrowToSpan } from "./list.js";
import { announceChange, choices, draw, make, setText } from "./page.js";

const MINUTE = 60_000;

/** @type {Record<string, {minutes: number, bins: number, tick: (time: number) => string}>} */
const RANGES = {
  Hour: { minutes: 1, bins: 60, tick: format.hour },
  Day: { minutes: 30, bins: 48, tick: format.hour },
  Week: { minutes: 180, bins: 56, tick: format.day },
  Month: { minutes: 720, bins: 64, tick: format.day },
  Year: { minutes: 10_080, bins: 52, tick: format.day },
};

let range = "Hour";

/** @param {string} label */
function chooseRange(label) {
  range = label;
  announceChange();
}

/**
 * @param {string | undefined} vhost
 * @param {number} now
 */
export async function refreshChart(vhost, now) {
  choices("ranges", Object.keys(RANGES), range, chooseRange);
  const { minutes, bins, tick } = RANGES[range];
  // Bins start at round local times, so that bars stand still between refreshes.
  const localMinute = Math.floor(now / MINUTE) - new Date(now).getTimezoneOffset();
  const from = (Math.floor(now / MINUTE) - (localMinute % Math.min(minutes, 1440))) * MINUTE;
  const histogram = await api.histogram({ vhost, from, minutes, bins });

  const { from_ms, step_ms, before, counts, after } = histogram;
  const notes = [`${format.number(counts.reduce((sum, count) => sum + count))} in view`];
  if (before) notes.push(`${format.number(before)} overdue`);
  if (after) notes.push(`${format.number(after)} later`);
  setText("chart-note", notes.join(" · "));

  const top = scaleTop(Math.max(...counts));
  draw("scale", top, () => [top, top / 2, 0].map((count) => make("span", {}, format.compact(count))));
  const ticks = [0, 1, 2, 3, 4].map((quarter) => tick(from_ms + (quarter * bins * step_ms) / 4));
  draw("ticks", ticks, () => ticks.map((label) => make("span", {}, label)));
  draw("bars", histogram, () => counts.map((count, index) => bar(count, top, from_ms + index * step_ms, step_ms)));
}

/**
 * A round number, at least `largest`, whose half is whole.
 * @param {number} largest
 */
function scaleTop(largest) {
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(largest, 1)));
  const tops = [1, 2, 3, 4, 6, 8, 10].map((factor) => factor * magnitude);
  return tops.find((top) => top >= largest && top % 2 === 0) ?? largest;
}

/**
 * @param {number} count
 * @param {number} top
 * @param {number} start
 * @param {number} length
 */
function bar(count, top, start, length) {
  const fill = make("span", {});
  fill.style.height = `${(100 * count) / top}%`;
  const title = `${format.counted(count, "message")} from ${format.moment(start)}`;
  return make("button", { title, disabled: count === 0, onclick: () => narrowToSpan(start, start + length) }, fill);
}
