// What the page knows of one plane of a result. A pixel, given as [row, column], is a box of cells.

import { counted, dateText, numberText } from "./text.js";

export const [WAITING, RUNNING, FINAL] = [0, 1, 2];
const NO_SIDE = { name: "", labels: [[""], [""]], places: [[0.5], [0.5]], backwards: false, sizes: [1], patches: [0] };
const span = (first, last) => (first === last ? first : `${first} to ${last}`);

// The rows or the columns. Places and edges run from 0 at the top, or the left, to 1.
class Side {
  constructor(description) {
    Object.assign(this, description);
    const [firsts, lasts] = this.places;
    this.count = firsts.length;
    this.edges = [+this.backwards, ...firsts.slice(1).map((first, i) => (lasts[i] + first) / 2), +!this.backwards];
  }

  // The two edges of some neighbouring pixels, the smaller first.
  extent(first, last = first) {
    return [this.edges[first], this.edges[last + 1]].sort((a, b) => a - b);
  }

  pixelAt(place) {
    const beyond = this.edges.findIndex((edge) => (this.backwards ? edge < place : edge > place));
    return this.moved(beyond < 0 ? this.count : beyond - 1, 0);
  }

  moved(pixel, steps) {
    return Math.min(Math.max(pixel + (this.backwards ? -steps : steps), 0), this.count - 1);
  }
}

export class Picture {
  // `listed` is "hit" or "event" for a result that lists such cells.
  constructor(variable, listed, plane, { sides, at, angles }) {
    Object.assign(this, { variable, listed, plane, at, angles, isLine: sides.length < 2, states: null, seen: 0, kind: "", selection: null });
    this.sides = [this.rows, this.columns] = [NO_SIDE, NO_SIDE, ...sides].slice(-2).map((side) => new Side(side));
    // Where a pixel can hold several hits, it shows how many.
    this.counts = Boolean(listed) && this.sides.some((side) => side.sizes.some((size) => size > 1));
    // By the number of a pixel: how many of its cells have come, and figures of their values.
    this.figures = new Map();
    this.range = this.spread = [Infinity, -Infinity];
  }

  add({ rows, seen, kind }) {
    Object.assign(this, { seen, kind: kind || this.kind });
    for (const row of rows) {
      const [number, cells, count, sum, low, high] = row.map(Number), old = this.figures.get(number) ?? { cells: 0, count: 0, sum: 0, low, high };
      this.figures.set(number, { cells: old.cells + cells, count: old.count + count, sum: old.sum + sum, low: Math.min(old.low, low), high: Math.max(old.high, high) });
    }
    const ends = (pick) => [...this.figures.values()].flatMap(pick).filter(Number.isFinite).reduce(([a, b], x) => [Math.min(a, x), Math.max(b, x)], [Infinity, -Infinity]);
    if (!rows.length) return;
    // `spread` holds all values, and `range` is that of the scale.
    this.spread = ends((each) => [each.low, each.high]);
    this.range = this.counts ? ends((each) => [0, each.count]) : this.isLine || this.kind === "date" ? this.spread : ends((each) => this.level(each));
  }

  level({ count, sum }) {
    return this.counts ? count : sum / count;
  }

  about([row, column]) {
    const { rows, columns } = this, number = row * columns.count + column, figures = this.figures.get(number);
    const state = Number(this.states[rows.patches[row] * (columns.patches.at(-1) + 1) + columns.patches[column]]);
    const size = rows.sizes[row] * columns.sizes[column];
    return { number, figures, state, size, isWhole: figures?.cells === size };
  }

  text(value) {
    if (this.kind === "date") return dateText(value);
    return numberText(value, this.spread[1] - this.spread[0]) + (this.kind === "duration" ? " days" : "");
  }

  where(first, last = first) {
    const named = this.sides.map(({ name, labels }, i) => name && `${name} ${span(labels[0][first[i]], labels[1][last[i]])}`);
    return named.filter(Boolean).join(", ");
  }

  describe(pixel) {
    const { number, figures, state, size, isWhole } = this.about(pixel);
    const angles = Object.entries(this.angles).filter(([, all]) => all[number] !== null);
    const parts = [this.where(pixel), ...angles.map(([name, all]) => `${name} ${size > 1 ? "about " : ""}${all[number]}`)];
    if (this.listed && figures && (this.counts || !figures.count)) parts.push(counted(figures.count, this.listed));
    if (figures?.count) {
      const hasMean = figures.low < figures.high && this.kind !== "date" && !this.listed, range = span(this.text(figures.low), this.text(figures.high));
      parts.push(hasMean ? `mean ${this.text(figures.sum / figures.count)} (${range})` : range);
    } else if (isWhole && !this.listed) parts.push("no value");
    if (!isWhole) parts.push((figures ? "the rest " : "") + ["waiting", "running", "final but not fetched yet"][state]);
    return parts.filter(Boolean).join(", ");
  }

  pixelAt(down, across) {
    return [this.rows.pixelAt(down), this.columns.pixelAt(across)];
  }

  // The selection's first and last pixel.
  corners() {
    const [a, b] = this.selection;
    return [Math.min, Math.max].map((pick) => [pick(a[0], b[0]), pick(a[1], b[1])]);
  }

  // The selection's first and last row, and its first and last column.
  box() {
    const [first, last] = this.corners();
    return [0, 1].map((side) => [first[side], last[side]]);
  }

  outline() {
    const [[top, bottom], [left, right]] = this.box().map((ends, side) => this.sides[side].extent(...ends));
    return { inset: [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ") };
  }
}
