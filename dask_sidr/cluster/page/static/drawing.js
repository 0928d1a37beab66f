// Draws a picture as a map or a line, with its ticks, its scale and its caption.

import { RUNNING } from "./picture.js";
import { $, element, say } from "./text.js";

const RAMP = [[38, 24, 95], [42, 92, 160], [34, 158, 150], [130, 205, 100], [246, 238, 120]];
// The share of a line's height that is left free above and below it.
const CLEARANCE = 0.04;

function colour(share) {
  const place = Math.min(Math.max(share, 0), 1) * (RAMP.length - 1), low = Math.min(Math.floor(place), RAMP.length - 2);
  return `rgb(${RAMP[low].map((value, i) => Math.round(value + (RAMP[low + 1][i] - value) * (place - low)))})`;
}

// With no picture, this clears everything.
export function draw(picture) {
  const canvas = $("canvas"), pen = canvas.getContext("2d");
  const [width, height] = [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((length) => Math.round(length * devicePixelRatio));
  label(picture, canvas.clientWidth, canvas.clientHeight);
  if (!picture) return;
  const { rows, columns, range: [low, high] } = picture, style = getComputedStyle(canvas);
  const ink = Object.fromEntries(["waiting", "running", "line", "band"].map((name) => [name, style.getPropertyValue(`--${name}`)]));
  const share = (value) => (high > low ? (value - low) / (high - low) : 0.5);
  // A box is at least one dot of the screen wide and tall, so that none vanishes.
  const fill = (fillStyle, globalAlpha, xs, ys) => {
    const [[left, right], [top, bottom]] = [[xs, width], [ys, height]].map(([ends, length]) => ends.map((end) => Math.round(Math.min(Math.max(end, 0), 1) * length)));
    Object.assign(pen, { fillStyle, globalAlpha }).fillRect(Math.min(left, width - 1), Math.min(top, height - 1), right - left || 1, bottom - top || 1);
  };
  const pixels = rows.sizes.flatMap((_, row) => columns.sizes.map((_, column) => ({ column, xs: columns.extent(column), ys: rows.extent(row), ...picture.about([row, column]) })));
  for (const { isWhole, state, xs, ys } of pixels) if (!isWhole) fill(state === RUNNING ? ink.running : ink.waiting, 1, xs, ys);
  const valued = pixels.filter(({ figures }) => figures?.count && !Number.isNaN(picture.level(figures)));
  const y = (value) => 1 - CLEARANCE - share(value) * (1 - 2 * CLEARANCE);
  for (const { column, figures, isWhole, xs, ys } of valued) {
    const level = picture.level(figures), opacity = isWhole ? 1 : 0.5;
    if (!picture.isLine) fill(colour(share(level)), opacity, xs, ys);
    else if (picture.counts) fill(ink.line, opacity, xs, [y(level), y(0)]);
    else {
      const [first, last] = columns.places.map((places) => places[column]).sort((a, b) => a - b), dot = 1.2 * devicePixelRatio;
      fill(figures.low < figures.high && !picture.listed ? ink.band : ink.line, 1, [first - dot / width, last + dot / width], [y(figures.high) - dot / height, y(figures.low) + dot / height]);
    }
  }
  if (picture.isLine && !picture.listed) {
    valued.forEach(({ column, figures }, i) => {
      const x = (columns.places[0][column] + columns.places[1][column]) / 2;
      pen[valued[i - 1]?.column === column - 1 ? "lineTo" : "moveTo"](x * width, y(picture.level(figures)) * height);
    });
    Object.assign(pen, { strokeStyle: ink.line, globalAlpha: 1, lineWidth: devicePixelRatio }).stroke();
  }
  for (const side of picture.sides.filter(({ patches }) => patches.at(-1) < 60)) {
    for (const edge of side.edges.filter((_, i) => side.patches[i] > side.patches[i - 1])) {
      fill("#888", 0.4, ...(side === rows ? [[0, 1], [edge, edge]] : [[edge, edge], [0, 1]]));
    }
  }
}

// At most so many ticks along a side, each with its place and its text, and none close to another.
function ticksAlong(side, most) {
  const ticks = [];
  for (let n = 0; n < most; n++) {
    const pixel = side.pixelAt((n + 0.5) / most), place = side.places[0][pixel];
    if (!ticks.length || place - ticks.at(-1)[0] > 0.75 / most) ticks.push([place, side.labels[0][pixel]]);
  }
  return ticks;
}

// A date between two others may not exist in their calendar, so a scale of dates has only its ends.
function ticksOfScale(picture, most) {
  const [low, high] = picture.range, steps = picture.kind === "date" && !picture.counts ? 1 : most - 1;
  if (low >= high) return low > high ? [] : [[0.5, picture.counts ? "0" : picture.text(low)]];
  const values = Array.from({ length: steps + 1 }, (_, n) => low + (n / steps) * (high - low));
  return [...new Set(picture.counts ? values.map(Math.round) : values)].map((value) => [(value - low) / (high - low), picture.counts ? String(value) : picture.text(value)]);
}

function label(picture, width, height) {
  const show = (selector, ticks) => $(selector).replaceChildren(...ticks.map(([place, text]) => {
    const tick = element("span", {}, text);
    tick.style.setProperty("--at", `${100 * place}%`);
    tick.style.setProperty("--shift", place < 0.08 ? "0%" : place > 0.92 ? "100%" : "50%");
    return tick;
  }));
  const isMap = picture && !picture.isLine, scale = picture ? ticksOfScale(picture, isMap && width < 500 ? 3 : 5) : [];
  const longest = Math.max(...(picture?.columns.labels[0].map((text) => text.length) ?? []), 6);
  show("#columns", picture ? ticksAlong(picture.columns, Math.max(Math.floor(width / (11 * longest + 20)), 1)) : []);
  show("#rows", isMap ? ticksAlong(picture.rows, Math.floor(height / 55)) : scale.map(([share, text]) => [1 - CLEARANCE - share * (1 - 2 * CLEARANCE), text]));
  show("#scale", isMap ? scale : []);
  $("#scale").style.background = isMap && scale.length ? `linear-gradient(to right, ${RAMP.map((rgb) => `rgb(${rgb})`)})` : "";
  if (!picture) return say("figcaption", "");
  const { variable: { title, units }, listed } = picture, sides = picture.sides.map((side) => side.name).filter(Boolean);
  const what = picture.counts ? `${listed}s of ${title} in each pixel` : listed === "event" ? `length of events of ${title}` : title + (units && !picture.kind ? ` (${units})` : "");
  say("figcaption", sides.length ? `${what}, by ${sides.join(" and ")}` : what);
}
